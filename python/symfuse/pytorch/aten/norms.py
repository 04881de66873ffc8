"""Layer, group, batch and weight norms, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

from symfuse import Tensor

from ..registry import Call, lowers
from .common import along, cast, operand, widened


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, True)
    return mean, (x - mean).square().mean(axes, True)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def through_normalising(dy: Tensor, unit: Tensor, scale: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient of `x`, given that of `unit = (x - mean) * scale`."""
    return (dy - dy.mean(axes, True) - unit * (dy * unit).mean(axes, True)) * scale


def on_channels(parameter: Tensor | None, x: Tensor) -> Any:
    return None if parameter is None else along(cast(parameter, x.dtype), 1, x.ndim)


@lowers("native_layer_norm")
def layer_norm(_: Call, x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    x = widened(x)
    mean, variance = moments(x, range(-len(shape), 0))
    scale = (variance + operand(eps, x.dtype)).rsqrt()
    return [affine((x - mean) * scale, weight, bias), mean, scale]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    _: Call, dy: Tensor, x: Tensor, shape: Sequence[Any], mean: Tensor, scale: Tensor, weight: Any, *__: Any
) -> list[Tensor]:
    dy, x = widened(dy), widened(x)
    rows, features = range(x.ndim - len(shape)), range(-len(shape), 0)
    mean, scale = (cast(it, x.dtype).reshape([*x.shape[: len(rows)], *[1] * len(shape)]) for it in (mean, scale))
    unit = (x - mean) * scale
    return [through_normalising(affine(dy, weight, None), unit, scale, features), (dy * unit).sum(rows), dy.sum(rows)]


def grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshape([x.shape[0], groups, math.prod(x.shape[1:]) // groups])


@lowers("native_group_norm")
def group_norm(_: Call, x: Tensor, weight: Any, bias: Any, *sizes: Any) -> list[Any]:
    groups, eps = sizes[-2:]
    mean, variance = moments(grouped(widened(x), groups), [-1])
    return [x.group_norm(groups, weight, bias, eps), mean, (variance + operand(eps, mean.dtype)).rsqrt()]


@lowers("native_group_norm_backward")
def group_norm_backward(
    _: Call, dy: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *sizes: Any
) -> list[Any]:
    groups = sizes[-2]
    dy, x = widened(dy), widened(x)
    mean, scale = (cast(it, x.dtype).unsqueeze(-1) for it in (mean, scale))
    unit = (grouped(x, groups) - mean) * scale
    dx = through_normalising(grouped(affine(dy, on_channels(weight, x), None), groups), unit, scale, [-1])
    others = [0, *range(2, x.ndim)]
    return [dx.reshape(x.shape), (dy * unit.reshape(x.shape)).sum(others), dy.sum(others)]


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update")
def batch_norm_inference(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float
) -> list[Any]:
    scale = (widened(variance) + operand(eps, widened(variance).dtype)).rsqrt()
    return [x.batch_norm(mean, variance, weight, bias, eps), mean, scale, None][: len(call.results)]


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> list[Any]:
    """Its last two results are the next running statistics."""
    if not training:
        return [*batch_norm_inference(call, x, weight, bias, mean, variance, momentum, eps)[:3], mean, variance]
    x = widened(x)
    own_mean, own_variance = moments(x, [0, *range(2, x.ndim)])
    scale = (own_variance + operand(eps, x.dtype)).rsqrt()
    results = [affine((x - own_mean) * scale, on_channels(weight, x), on_channels(bias, x)), own_mean, scale]
    if mean is None:
        return results
    count, share = operand(x.shape[0] * math.prod(x.shape[2:]), x.dtype), operand(momentum, x.dtype)
    latest = own_mean, own_variance * (count / (count - 1.0))
    running = zip((mean, variance), latest, strict=True)
    return results + [cast(old, x.dtype) * (1.0 - share) + new.reshape([-1]) * share for old, new in running]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_alone(call: Call, x: Tensor, weight: Any, bias: Any, _: bool, momentum: float, eps: float) -> list[Any]:
    return batch_norm(call, x, weight, bias, None, None, True, momentum, eps)


@lowers("_batch_norm_with_update_functional")
def batch_norm_with_reserve(call: Call, *arguments: Any) -> list[Any]:
    results = batch_norm(call, *arguments[:5], True, *arguments[5:])  # type: ignore[call-arg]
    return [*results[:3], None, *results[3:]]


@lowers("native_batch_norm_backward batch_norm_backward")
def batch_norm_backward(_: Call, dy: Tensor, x: Tensor, weight: Any, *rest: Any) -> list[Tensor]:
    running_mean, running_variance, mean, scale, training, eps = rest[:6]
    dy, x = widened(dy), widened(x)
    if not training:
        mean, scale = running_mean, (cast(running_variance, x.dtype) + operand(eps, x.dtype)).rsqrt()
    mean, scale = on_channels(mean, x), on_channels(scale, x)
    others = [0, *range(2, x.ndim)]
    unit, slope = (x - mean) * scale, affine(scale, on_channels(weight, x), None)
    of_weight, of_bias = (dy * unit).sum(others, True), dy.sum(others, True)
    count = operand(x.shape[0] * math.prod(x.shape[2:]), x.dtype)
    return [((dy - of_bias / count - unit * (of_weight / count)) if training else dy) * slope, of_weight, of_bias]


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    _: Call, dy: Tensor, direction: Tensor, length: Tensor, norm: Tensor, axis: int
) -> list[Tensor]:
    dy, others = widened(dy), [other for other in range(dy.ndim) if other != axis % dy.ndim]
    length, norm = (along(cast(it, dy.dtype).reshape([-1]), axis, dy.ndim) for it in (length, norm))
    unit = cast(direction, dy.dtype) / norm
    of_length = (dy * unit).sum(others, True)
    return [(dy - unit * of_length) * (length / norm), of_length]
