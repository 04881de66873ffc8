"""Under autocast, has the gradients of weights and biases leave their matmul in `f32`, where PyTorch rounds them to halves first."""

import torch
from torch.fx import Graph, Node

from .fx import call

aten = torch.ops.aten


def widen_gradients(backward: Graph) -> None:
    for cast in backward.find_nodes(op="call_function", target=aten._to_copy.default):
        matmul, transposes = cast.all_input_nodes[0], 0
        while matmul.target is aten.t.default and len(matmul.users) == 1:
            matmul, transposes = matmul.all_input_nodes[0], transposes + 1
        if matmul.target is aten.mm.default and len(matmul.users) == 1 and _is_widened_result(cast, matmul):
            _replace(cast, matmul, transposes)
        else:
            _widen_sum(cast)


def _widen_sum(cast: Node) -> None:
    """A bias's gradient is a view of a sum."""
    view = cast.all_input_nodes[0]
    total = view.all_input_nodes[0] if view.target is aten.view.default and len(view.users) == 1 else view
    if total.target is aten.sum.dim_IntList and len(total.users) == 1 and _is_widened_result(cast, total):
        total.update_kwarg("dtype", torch.float32)
        for node in {total, view}:
            node.meta["val"] = node.meta["val"].float()


def _is_widened_result(cast: Node, rounded: Node) -> bool:
    half, wide = rounded.meta["val"], cast.meta["val"]
    is_widened = half.dtype in (torch.float16, torch.bfloat16) and wide.dtype == torch.float32
    return is_widened and half.device == wide.device and all(user.op == "output" for user in cast.users)


def _replace(cast: Node, matmul: Node, transposes: int) -> None:
    """The compiler multiplies widened halves as halves. What is left of `cast` only gives the result its strides."""
    with cast.graph.inserting_before(cast):
        wide = call(aten.mm.default, *(call(aten._to_copy.default, it, dtype=torch.float32) for it in matmul.args))
        wide.stack_trace = matmul.stack_trace
        unused = cast.all_input_nodes[0]
        cast.replace_input_with(unused, call(aten.t.default, wide) if transposes % 2 else wide)
    for _ in range(transposes + 1):
        before = unused.all_input_nodes[0]
        cast.graph.erase_node(unused)
        unused = before
