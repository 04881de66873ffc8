"""Reductions, running totals and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import symfuse as sf
from symfuse import DType, Tensor

from ..registry import Call, Unsupported, lowers
from .common import along, at_least_1d, cast, operand, ordered, widened

Axes = int | Sequence[int] | None


def axes_of(x: Tensor, axes: Axes) -> Axes:
    """PyTorch takes an empty list for all the axes, and lets a scalar have an axis 0."""
    return None if x.ndim == 0 or axes == [] else axes


def total(call: Call, x: Tensor) -> Tensor:
    """The terms of a sum or a product."""
    return cast(x, DType.I64) if call.dtype is DType.Bool else cast(x, call.dtype)


def reduction(names: str, reduce: Callable[..., Tensor], prepare: Callable[[Call, Tensor], Tensor]) -> None:
    @lowers(names)
    def lowering(call: Call, x: Tensor, axes: Axes = None, keepdim: Any = False) -> Tensor:
        return reduce(prepare(call, x), axes_of(x, axes), keepdim is True)


reduction("sum sum.dim_IntList", sf.sum, total)
reduction("prod prod.dim_int", sf.prod, total)
reduction("mean mean.dim", sf.mean, total)
reduction("amax max", sf.max, lambda _, x: ordered(x))
reduction("amin min", sf.min, lambda _, x: ordered(x))
reduction("argmax", sf.argmax, lambda _, x: ordered(x))
reduction("argmin", sf.argmin, lambda _, x: ordered(x))
reduction("logsumexp", sf.logsumexp, total)


def listed(names: str, reduce: Callable[..., Tensor]) -> None:
    """For the operators to which an empty list means no axis."""

    @lowers(names)
    def lowering(_: Call, x: Tensor, axes: Axes = None, keepdim: Any = False) -> Tensor:
        return x if axes == [] else reduce(ordered(x), axes_of(x, axes), keepdim is True)


listed("any any.dim any.dims", sf.any)
listed("all all.dim all.dims", sf.all)
listed("prims.sum", sf.sum)
listed("prims.prod", sf.prod)
listed("prims.amax", sf.max)
listed("prims.amin", sf.min)


@lowers("max.dim")
def max_with_position(_: Call, x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    x = at_least_1d(ordered(x))
    return [x.max(axis, keepdim), x.argmax(axis, keepdim)]


@lowers("min.dim")
def min_with_position(_: Call, x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    x = at_least_1d(ordered(x))
    return [x.min(axis, keepdim), x.argmin(axis, keepdim)]


@lowers("var_mean.correction")
def var_mean(_: Call, x: Tensor, axes: Axes, correction: Any, keepdim: bool) -> list[Tensor]:
    x, axes = widened(x), axes_of(x, axes)
    mean = x.mean(axes, True)
    count = math.prod(x.shape if axes is None else [x.shape[axis] for axis in axes])  # type: ignore[union-attr]
    freedom = (operand(count, x.dtype) - operand(1 if correction is None else correction, x.dtype)).maximum(0)
    return [(x - mean).square().sum(axes, keepdim) / freedom, mean]


@lowers("var.correction prims.var")
def var(call: Call, x: Tensor, axes: Axes, correction: Any, keepdim: Any = False) -> Tensor:
    return var_mean(call, x, axes, correction, keepdim is True)[0]


@lowers("count_nonzero.dim_IntList count_nonzero")
def count_nonzero(_: Call, x: Tensor, axes: Axes) -> Tensor:
    return cast(x, DType.Bool).sum(axes_of(x, axes))


@lowers("cumsum")
def cumsum(call: Call, x: Tensor, axis: int) -> Tensor:
    return at_least_1d(total(call, x)).cumsum(axis)


@lowers("cumprod")
def cumprod(call: Call, x: Tensor, axis: int) -> Tensor:
    return at_least_1d(total(call, x)).cumprod(axis)


def running(names: str, extreme: Callable[[Tensor, int], Tensor]) -> None:
    @lowers(names)
    def lowering(_: Call, x: Tensor, axis: int) -> list[Tensor]:
        x = at_least_1d(ordered(x))
        values = extreme(x, axis)
        is_latest = (x == values) | x.isnan() if x.dtype.is_float else x == values
        return [values, is_latest.where(along(sf.arange(x.shape[axis]), axis, x.ndim), 0).cummax(axis)]


running("cummax", sf.cummax)
running("cummin", sf.cummin)


@lowers("logcumsumexp")
def logcumsumexp(_: Call, x: Tensor, axis: int) -> Tensor:
    """Each step doubles the run of elements that a total covers."""
    x = widened(at_least_1d(x))
    length = x.shape[axis]
    if not isinstance(length, int):
        raise Unsupported("its length is symbolic")
    for step in range((length - 1).bit_length()):
        x = x.logaddexp(x.pad(axis, 1 << step, 0, -math.inf).narrow(axis, 0, length))
    return x


@lowers("_softmax")
def softmax(call: Call, x: Tensor, axis: int, _: bool) -> Tensor:
    return at_least_1d(cast(x, call.dtype)).softmax(axis)


@lowers("_safe_softmax")
def safe_softmax(call: Call, x: Tensor, axis: int, _: Any) -> Tensor:
    x = at_least_1d(cast(x, call.dtype))
    return (x.max(axis, True) == -math.inf).where(0, x.softmax(axis))


@lowers("_log_softmax")
def log_softmax(call: Call, x: Tensor, axis: int, _: bool) -> Tensor:
    return at_least_1d(cast(x, call.dtype)).log_softmax(axis)


@lowers("_softmax_backward_data")
def softmax_backward(_: Call, dy: Tensor, y: Tensor, axis: int, __: Any) -> Tensor:
    dy, y = widened(at_least_1d(dy)), widened(at_least_1d(y))
    return y * (dy - (dy * y).sum(axis, True))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(_: Call, dy: Tensor, y: Tensor, axis: int, __: Any) -> Tensor:
    dy, y = widened(at_least_1d(dy)), widened(at_least_1d(y))
    return dy - y.exp() * dy.sum(axis, True)
