"""What the backward pass computes again, because our kernels do that as they load.

PyTorch's min-cut partition takes every operator that Inductor would have decomposed for a kernel of its own. So it saves a
norm's result for the activation's gradient, and under autocast the `f32` copy of the norm's input too.
"""

import math

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .fx import call, is_elementwise, is_view, mutated_inputs, reads_elementwise
from .renormalise import NORMS, renormalise

aten = torch.ops.aten

_MAX_POOLS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}


def prefer_recomputing(graph: Graph, forward: set[Node], overwritten: set[Node]) -> None:
    """Changes the graph of both passes, of which the nodes in `forward` are needed for the first."""
    _forget_running_statistics(graph)
    # What lies in a checkpoint is as the user has asked.
    free = [node for node in graph.nodes if node in forward and "recompute" not in node.meta]
    for node in free:
        if node in overwritten:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif _widens(node) or any(test(node, forward) for test in (_is_saved_view, _grows, _follows_from_what_is_kept)):
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        elif node.target in _MAX_POOLS:
            _narrow_positions(node, forward)
        elif node.target in NORMS:
            renormalise(node, forward, overwritten)


def _forget_running_statistics(graph: Graph) -> None:
    """In training the gradient of a batch norm does not read them. Unless they are saved, they are updated in place."""
    for gradient in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        dy, x, weight, _, _, mean, scale, is_training, *rest = gradient.args
        if is_training:
            gradient.args = (dy, x, weight, None, None, mean, scale, is_training, *rest)


def overwritten_in(graph: Graph) -> set[Node]:
    """The inputs that the graph writes to, their views, and what reads those. None of that can be computed again."""
    aliases = mutated_inputs(graph)
    for alias in aliases:
        aliases += filter(is_view, alias.users)
    return {*aliases, *(user for alias in aliases for user in alias.users if user.target not in NORMS)}


def _is_saved_view(node: Node, forward: set[Node]) -> bool:
    """If its base is saved instead, no two saved tensors share memory, and each can be freed and counted."""
    # An `_unsafe_view` follows a copy, which would be made again.
    if not is_view(node) or node.target is aten._unsafe_view.default:
        return False
    return any(user not in forward or _is_saved_view(user, forward) for user in node.users)


def _grows(node: Node, forward: set[Node]) -> bool:
    """Whether it is one of several concats that start alike, as in a DenseNet. Made again, they are slices of the longest."""
    if node.target is not aten.cat.default or node.users.keys() <= forward:
        return False
    first = node.args[0][0]
    return sum(user.target is aten.cat.default and user.args[0][0] is first for user in first.users) > 2


def _widens(node: Node) -> bool:
    """Whether it is a cast to a wider dtype, or a softmax whose logits are elementwise functions of narrower scores."""
    if node.target not in (aten._to_copy.default, aten._softmax.default):
        return False
    source, wide = node.all_input_nodes[0], node.meta["val"]
    while node.target is aten._softmax.default and _is_free(source) and _has_dtype(source, wide.dtype):
        source = source.all_input_nodes[0]
    narrow = source.meta["val"]
    return (
        isinstance(narrow, torch.Tensor)
        and narrow.device == wide.device
        and narrow.element_size() < wide.element_size()
    )


def _has_dtype(node: Node, dtype: torch.dtype) -> bool:
    return isinstance(node.meta["val"], torch.Tensor) and node.meta["val"].dtype == dtype


def _is_free(node: Node) -> bool:
    return node.target is aten._to_copy.default or is_elementwise(node) or is_view(node)


def _follows_from_what_is_kept(node: Node, forward: set[Node]) -> bool:
    """Whether only elementwise gradients read it, and it is an elementwise function of one tensor that a gradient reads."""
    gradients = node.users.keys() - forward
    if not gradients or not all(map(reads_elementwise, gradients)):
        return False
    while is_elementwise(node) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
        if node.users.keys() - forward:
            return True
    return False


def _narrow_positions(pool: Node, forward: set[Node]) -> None:
    """Has the gradient of a max pool keep its positions in as few bytes as hold them."""
    pixels = math.prod(pool.args[0].meta["val"].shape[-_MAX_POOLS[pool.target] :])
    dtypes = [it for it in (torch.int16, torch.int32) if isinstance(pixels, int) and pixels <= torch.iinfo(it).max]
    for positions in [user for user in pool.users if user.args[1] == 1 and dtypes]:
        gradients = positions.users.keys() - forward
        with pool.graph.inserting_before(positions.next):
            wide = call(
                aten._to_copy.default, call(aten._to_copy.default, positions, dtype=dtypes[0]), dtype=torch.int64
            )
        wide.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        for gradient in gradients:
            gradient.replace_input_with(positions, wide)
