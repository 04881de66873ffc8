"""Convolutions, and their gradients."""

import functools
from collections.abc import Sequence
from typing import Any

from symfuse import Tensor

from ..registry import Call, lowers
from .common import per_axis, pulled_back, widened


@lowers("convolution _convolution")
def convolution(_: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, is_transposed, output_padding, groups = geometry[:6]
    stride, padding, dilation, output_padding = (
        per_axis(it, x.ndim - 2) for it in (stride, padding, dilation, output_padding)
    )
    if is_transposed:
        return x.conv_transpose(weight, bias, stride, padding, dilation, groups, output_padding=output_padding)
    return x.conv(weight, bias, stride, padding, dilation, groups)


@lowers("convolution_backward")
def convolution_backward(call: Call, dy: Tensor, x: Tensor, weight: Tensor, _: Sequence[Any], *rest: Any) -> list[Any]:
    @functools.cache
    def gradients() -> list[Tensor]:
        return pulled_back(lambda x, weight: convolution(call, x, weight, None, *rest), [x, weight], dy)

    return [lambda: gradients()[0], lambda: gradients()[1], lambda: widened(dy).sum([0, *range(2, dy.ndim)])]
