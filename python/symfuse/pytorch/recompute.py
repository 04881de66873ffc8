"""What the backward pass computes again, because our kernels do that as they load.

PyTorch's min-cut partition takes every operator that Inductor would have decomposed for a kernel of its own. So it saves a
norm's result for the activation's gradient, and under autocast the `f32` copy of the norm's input too.
"""

import math

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from .fx import call, is_view
from .registry import operators

aten = torch.ops.aten

_BATCH_NORMS = set(operators("_native_batch_norm_legit_functional _batch_norm_with_update_functional"))
_NORMS = {aten.native_layer_norm.default, aten.native_group_norm.default, *_BATCH_NORMS}
_STATISTIC_BYTES = 4
_MAX_POOLS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}
_ALIASES = set(operators("detach alias"))


def prefer_recomputing(graph: Graph, forward: set[Node]) -> None:
    """Changes the graph of both passes, of which the nodes in `forward` are needed for the first."""
    for gradient in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        dy, x, weight, _, _, mean, scale, is_training, *rest = gradient.args
        if is_training:  # it does not read the running statistics, which can then be updated in place
            gradient.args = (dy, x, weight, None, None, mean, scale, is_training, *rest)
    # What lies in a checkpoint is as the user has asked.
    free = [node for node in graph.nodes if node in forward and "recompute" not in node.meta]
    for node in free:
        if _widens(node) or any(test(node, forward) for test in (_is_saved_view, _grows, _follows_from_what_is_kept)):
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        elif node.target in _MAX_POOLS:
            _narrow_positions(node, forward)
        elif node.target in _NORMS and _has_exact_statistics(node):
            results = {user.args[1]: user for user in node.users}
            if results.keys() >= {0, 1, 2}:
                with graph.inserting_before(max(node.users).next):
                    _substitute(results[0], _normalised_again(node, results[1], results[2]), forward)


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
    if node.target is not aten._to_copy.default:
        return False
    narrow, wide = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return narrow.device == wide.device and narrow.element_size() < wide.element_size()


def _follows_from_what_is_kept(node: Node, forward: set[Node]) -> bool:
    """Whether only elementwise gradients read it, and it is an elementwise function of one tensor that a gradient reads."""
    gradients = node.users.keys() - forward
    if not gradients or not all(map(_fuses, gradients)):
        return False
    while _is_elementwise(node) and len(node.all_input_nodes) == 1:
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
            wide = call(aten._to_copy.default, call(aten._to_copy.default, positions, dtype=dtypes[0]), dtype=torch.int64)
        wide.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        for gradient in gradients:
            gradient.replace_input_with(positions, wide)


def _has_exact_statistics(norm: Node) -> bool:
    """Whether its second and third results are the mean and the scale that it has applied, unrounded."""
    if norm.target is aten._native_batch_norm_legit_functional.default and not norm.args[5]:
        return False
    y, mean, *_ = norm.meta["val"]
    has_fixed_channels = norm.target is aten.native_layer_norm.default or (isinstance(y.shape[1], int) and y.shape[1] > 0)
    return has_fixed_channels and mean.element_size() >= _STATISTIC_BYTES


def _normalised_again(norm: Node, mean: Node, scale: Node) -> Node:
    fake = norm.meta["val"][0]
    weight, bias = norm.args[2:4] if norm.target is aten.native_layer_norm.default else norm.args[1:3]
    if norm.target is aten.native_group_norm.default:
        mean, scale = (_for_each_channel(it, fake.shape[1]) for it in (mean, scale))
    if norm.target is not aten.native_layer_norm.default:
        mean, scale, weight, bias = (it and _with_axes(it, fake.ndim - 2) for it in (mean, scale, weight, bias))
    y = call(aten.mul.Tensor, call(aten.sub.Tensor, norm.args[0], mean), scale)
    y = y if weight is None else call(aten.mul.Tensor, y, weight)
    y = y if bias is None else call(aten.add.Tensor, y, bias)
    return y if y.meta["val"].dtype == fake.dtype else call(aten._to_copy.default, y, dtype=fake.dtype)


def _for_each_channel(of_groups: Node, channels: int) -> Node:
    share = channels // of_groups.meta["val"].shape[1]
    return call(aten.view.default, call(aten.repeat.default, _with_axes(of_groups, 1), [1, 1, share]), [-1, channels])


def _with_axes(x: Node, count: int) -> Node:
    return x if count == 0 else _with_axes(call(aten.unsqueeze.default, x, -1), count - 1)


def _substitute(value: Node, again: Node, forward: set[Node]) -> None:
    """Has the gradients read `again`, if they are all elementwise. Then does the same for the activations of `value`."""
    gradients = [user for user in value.users if user not in forward]
    activations = [user for user in value.users if user in forward and user.all_input_nodes == [value]]
    if all(map(_fuses, gradients)):
        for gradient in gradients:
            gradient.replace_input_with(value, again)
    for activation in filter(_is_elementwise, activations):
        if "recompute" not in activation.meta and activation.args[0] is value:
            args = map_arg(activation.args, lambda _: again)
            _substitute(activation, call(activation.target, *args, **activation.kwargs), forward)


def _fuses(gradient: Node) -> bool:
    return all(map(_fuses, gradient.users)) if gradient.target in _ALIASES else _is_elementwise(gradient)


def _is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and not node.is_impure()
