"""Keeps the logits of a linear layer and its cross-entropy from being saved between the passes.

Within one pass the compiler cuts such a chain into pieces of its rows. So the gradients are taken in the forward pass, for a
cotangent of 1, and the backward pass only scales them. Where that cannot be done, it computes very large logits again.
"""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .fx import ancestors, call, hinted_bytes, is_view
from .registry import operators

aten = torch.ops.aten

_ENDS = set(operators("mm sum.dim_IntList"))
_LINEAR_IN_FIRST = set(operators("_log_softmax_backward_data _to_copy tanh_backward clone mul.Tensor div.Tensor"))
_MATMULS = set(operators("mm addmm"))
_MIN_RECOMPUTED_BYTES = 1 << 30


def avoid_saving_logits(graph: Graph, forward: set[Node], overwritten: set[Node]) -> None:
    """Changes the graph of both passes, of which the nodes in `forward` are needed for the first."""
    for gradient in graph.find_nodes(op="call_function", target=aten.nll_loss_backward.default):
        cotangent, log_probabilities = gradient.all_input_nodes[:2]
        if "recompute" in log_probabilities.meta:
            continue
        ends = _ends_of(gradient, forward) if cotangent.meta["val"].ndim == 0 else []
        if ends and sum(map(hinted_bytes, ends)) * 2 < hinted_bytes(gradient):
            _scale_afterwards(gradient, cotangent, ends)
        elif hinted_bytes(log_probabilities) >= _MIN_RECOMPUTED_BYTES:
            _recompute_from_matmul(log_probabilities, overwritten)


def _ends_of(gradient: Node, forward: set[Node]) -> list[Node]:
    """The matmuls and sums that `gradient` comes to, if it is all that they need of the backward pass and they are linear in it."""
    ends, chain = [], [gradient]
    for node in chain:
        # Without the scale of its loss, a gradient in `f16` may underflow.
        if node.meta["val"].dtype == torch.float16:
            return []
        for user in node.users:
            others = [argument for argument in user.all_input_nodes if argument is not node]
            is_own = user.args.count(node) == 1 and not any(map(_is_cotangent, ancestors(others, stop=forward)))
            if is_own and user.target in _ENDS:
                ends.append(user)
            elif is_own and user.args[0] is node and (user.target in _LINEAR_IN_FIRST or _is_plain_view(user)):
                chain.append(user)
            else:
                return []
    return ends


def _is_cotangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in node.name


def _is_plain_view(node: Node) -> bool:
    return is_view(node) and isinstance(node.meta["val"], torch.Tensor)


def _scale_afterwards(gradient: Node, cotangent: Node, ends: list[Node]) -> None:
    graph, fake = gradient.graph, cotangent.meta["val"]
    with graph.inserting_before(gradient):
        one = graph.call_function(aten.full.default, ([], 1.0), {"dtype": fake.dtype, "device": fake.device})
    with fake.fake_mode:
        one.meta["val"] = torch.ones_like(fake)
    gradient.replace_input_with(cotangent, one)
    for end in ends:
        users = list(end.users)
        with graph.inserting_before(end.next):
            scaled = call(aten.mul.Tensor, end, cotangent)
        for user in users:
            user.replace_input_with(end, scaled)


def _recompute_from_matmul(log_probabilities: Node, overwritten: set[Node]) -> None:
    chain = [log_probabilities]
    while chain[-1].target not in _MATMULS:
        node = chain[-1]
        if len(node.all_input_nodes) != 1 or node.is_impure() or any(user.op == "output" for user in node.users):
            return
        chain.append(node.all_input_nodes[0])
    if not overwritten.isdisjoint(chain):
        return
    for node in chain:
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
