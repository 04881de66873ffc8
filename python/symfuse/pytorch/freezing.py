"""Folds a batch norm of frozen parameters into the convolution before it, as Inductor's freezing and the exporters do."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch.fx import Node

from .aten.common import along, cast, operand, widened
from .lowering import Operand

aten = torch.ops.aten


def foldable_convolution(norm: Node, frozen: Container[Node]) -> Node | None:
    """The convolution that `norm` can be folded into, if there is one."""
    if norm.target is not aten._native_batch_norm_legit_no_training.default:
        return None
    convolution = norm.all_input_nodes[0]
    if convolution.target is not aten.convolution.default or len(convolution.users) > 1:
        return None
    parameters = [it for it in (*convolution.args[1:3], *norm.args[1:5]) if it is not None]
    is_transposed = convolution.args[6]
    wants_statistics = any(user.args[1] != 0 for user in norm.users)
    return convolution if all(it in frozen for it in parameters) and not (is_transposed or wants_statistics) else None


def folded_arguments(convolution: Node, norm: Node, operands_of: Callable[[Any], Any]) -> list[Any]:
    """The arguments with which `convolution` gives the result of `norm`."""
    x, filters, bias, *geometry = operands_of(convolution.args)
    gain, shift, mean, variance = (it and widened(it.value) for it in operands_of(norm.args[1:5]))
    scale = (variance + operand(norm.args[6], variance.dtype)).rsqrt()
    scale = scale if gain is None else scale * gain
    offset = (-mean if bias is None else widened(bias.value) - mean) * scale
    offset = offset if shift is None else offset + shift
    scaled = widened(filters.value) * along(scale, 0, filters.value.ndim)
    return [x, *(Operand(None, cast(it, filters.value.dtype)) for it in (scaled, offset)), *geometry]
