"""Applies a norm again in the backward pass, for the gradient of its activation, so that its result need not be saved.

Its own gradient keeps its input and its statistics anyway, and our kernels apply those as they load.
"""

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .fx import call, is_elementwise, reads_elementwise
from .registry import operators

aten = torch.ops.aten

_BATCH_NORMS = set(operators("_native_batch_norm_legit_functional _batch_norm_with_update_functional"))
NORMS = {aten.native_layer_norm.default, aten.native_group_norm.default, *_BATCH_NORMS}
_STATISTIC_BYTES = 4


def renormalise(norm: Node, forward: set[Node], overwritten: set[Node]) -> None:
    """The nodes in `forward` are needed for the first pass, and those that are `overwritten` cannot be read after it."""
    results = {user.args[1]: user for user in norm.users}
    if results.keys() >= {0, 1, 2} and _has_exact_statistics(norm) and overwritten.isdisjoint(_parameters(norm)):
        with norm.graph.inserting_before(max(norm.users).next):
            _substitute(results[0], _normalised_again(norm, results[1], results[2]), forward)


def _parameters(norm: Node) -> tuple[Node, Node]:
    """Its weight and its bias, either of which may be `None`."""
    return norm.args[2:4] if norm.target is aten.native_layer_norm.default else norm.args[1:3]


def _has_exact_statistics(norm: Node) -> bool:
    """Whether its second and third results are the mean and the scale that it has applied, unrounded."""
    if norm.target is aten._native_batch_norm_legit_functional.default and not norm.args[5]:
        return False
    y, mean, *_ = norm.meta["val"]
    has_fixed_channels = norm.target is aten.native_layer_norm.default or (isinstance(y.shape[1], int) and y.shape[1] > 0)
    return has_fixed_channels and mean.element_size() >= _STATISTIC_BYTES


def _normalised_again(norm: Node, mean: Node, scale: Node) -> Node:
    fake = norm.meta["val"][0]
    weight, bias = _parameters(norm)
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
    if all(map(reads_elementwise, gradients)):
        for gradient in gradients:
            gradient.replace_input_with(value, again)
    for activation in filter(is_elementwise, activations):
        if "recompute" not in activation.meta and activation.args[0] is value:
            args = map_arg(activation.args, lambda _: again)
            _substitute(activation, call(activation.target, *args, **activation.kwargs), forward)
