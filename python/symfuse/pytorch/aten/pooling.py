"""Pools, and their gradients."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import symfuse as sf
from symfuse import DType, Tensor

from ..registry import Call, Unsupported, lowers
from .common import along, per_axis, pulled_back, widened

_MAX_TAPS = 256
_MAX_OVERLAPS = 32


def batched(x: Tensor, axes: int) -> Tensor:
    """PyTorch lets the batch be left out."""
    return x.unsqueeze(0) if x.ndim == axes + 1 else x


def windows(axes: int, kernel: Sequence[Any], stride: Sequence[Any], *others: Sequence[Any]) -> list[list[Any]]:
    return [per_axis(values, axes) for values in (kernel, stride or kernel, *others)]


def greatest_positions(x: Tensor, counts: Sequence[Any], geometry: Sequence[Sequence[int]]) -> Tensor:
    """For each window, where in its channel the first of its greatest elements is, or its last NaN."""
    kernel, stride, padding, dilation = geometry
    if math.prod(kernel) > _MAX_TAPS:
        raise Unsupported("its window is too large to tell positions in")
    padded = x
    for axis, count in enumerate(counts):
        reach = (count - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1
        padded = padded.pad(axis + 2, padding[axis], sf.Size.max(reach - padding[axis] - x.shape[axis + 2], 0))
    shape = [*x.shape[:2], *counts]
    best, found = sf.zeros(x.dtype, shape), sf.full(DType.I64, shape, -1)
    for tap in itertools.product(*map(range, kernel)):
        value, is_inside, position = padded, sf.ones(DType.Bool, []), sf.zeros(DType.I64, [])
        for axis, count in enumerate(counts):
            first, extent = tap[axis] * dilation[axis], x.shape[axis + 2]
            value = value.slice(axis + 2, first, None, stride[axis]).narrow(axis + 2, 0, count)
            at = along(sf.arange(count) * stride[axis] + (first - padding[axis]), axis + 2, x.ndim)
            is_inside, position = is_inside & (at >= 0) & (at < extent), position * extent + at
        is_better = (value > best) | (found < 0)
        is_better = is_inside & (is_better | value.isnan() if x.dtype.is_float else is_better)
        best, found = is_better.where(value, best), is_better.where(position, found)
    return found


def gathered_by_greatest(
    dy: Tensor, positions: Tensor, extents: Sequence[Any], stride: list[int], padding: list[int], overlaps: list[int]
) -> Tensor:
    """For each element, the sum of `dy` over the windows that have chosen it. It lies in `overlaps` along each axis."""
    first = dy.ndim - len(extents)
    own = sf.arange(math.prod(extents)).reshape(extents)

    def of_window(x: Tensor, steps_back: Sequence[int]) -> Tensor:
        for axis, (extent, step, before, back) in enumerate(zip(extents, stride, padding, steps_back, strict=True), first):
            missing = sf.Size.max((extent + before) // step + 1 - x.shape[axis] - back, 0)
            x = x.pad(axis, back, missing).repeat(axis, step).narrow(axis, before, extent)
        return x

    shares = [
        (of_window(positions, steps_back) == own).where(of_window(dy, steps_back), 0.0)
        for steps_back in itertools.product(*map(range, overlaps))
    ]
    return sum(shares[1:], shares[0])


def adaptive_greatest_positions(x: Tensor, counts: Sequence[Any]) -> Tensor:
    """For each cell, where in its channel the first of its greatest elements is. A short cell repeats its last."""
    positions = sf.zeros(DType.I64, [])
    for axis, (extent, count) in enumerate(zip(x.shape[2:], counts, strict=True)):
        cells = sf.arange(count)[:, None]
        longest = extent // count + 2
        at = (cells * extent // count + sf.arange(longest)).minimum(((cells + 1) * extent - 1) // count)
        shape = [1] * 2 * len(counts)
        shape[axis], shape[len(counts) + axis] = count, longest
        positions = positions * extent + at.reshape(shape)
    positions = positions.flatten(len(counts))
    taps = x.flatten(2).take(positions, 2).argmax(-1, True)
    return positions[None, None].take_along_axis(taps, -1).squeeze(-1)


def declare(axes: int) -> None:
    """The pools over that many spatial `axes`."""

    @lowers(f"max_pool{axes}d_with_indices")
    def max_pool(call: Call, x: Tensor, *fields: Any) -> list[Any]:
        x, geometry = batched(x, axes), windows(axes, *fields[:4])
        kernel, stride, padding, dilation = geometry
        greatest = x.max_pool(kernel, stride, padding, dilation, ceil_mode=fields[4])
        return [greatest, lambda: greatest_positions(x, call.shape[-axes:], geometry)]

    @lowers(f"adaptive_max_pool{axes}d")
    def adaptive_max_pool(_: Call, x: Tensor, size: Sequence[Any]) -> list[Any]:
        x = batched(x, axes)
        return [x.adaptive_max_pool(size), lambda: adaptive_greatest_positions(x, size)]

    @lowers(f"max_pool{axes}d_with_indices_backward")
    def max_pool_backward(call: Call, dy: Tensor, x: Tensor, *fields: Any) -> Tensor:
        kernel, stride, padding, dilation = windows(axes, *fields[:4])
        overlaps = [(taps - 1) * gap // step + 1 for taps, gap, step in zip(kernel, dilation, stride, strict=True)]
        if not all(isinstance(it, int) for it in overlaps) or math.prod(overlaps) > _MAX_OVERLAPS:
            return scattered_to_greatest(call, dy, x, fields[-1])
        return gathered_by_greatest(widened(dy), fields[-1], x.shape[-axes:], stride, padding, overlaps)

    @lowers(f"adaptive_max_pool{axes}d_backward")
    def scattered_to_greatest(_: Call, dy: Tensor, x: Tensor, positions: Tensor) -> Tensor:
        zeros = sf.zeros(widened(dy).dtype, [*x.shape[:-axes], math.prod(x.shape[-axes:])])
        return zeros.scatter_along_axis(positions.flatten(-axes), widened(dy).flatten(-axes), -1, "Add").reshape(x.shape)

    @lowers(f"avg_pool{axes}d")
    def avg_pool(_: Call, x: Tensor, *fields: Any) -> Tensor:
        kernel, stride, padding = windows(axes, *fields[:3])
        ceil_mode, counts_padding, divisor = fields[3:]
        x = batched(x, axes)
        if divisor is None:
            return x.avg_pool(kernel, stride, padding, 1, ceil_mode, count_include_pad=counts_padding)
        # Padded for real, and so far that no window hangs over, every window has all its taps.
        x = widened(x)
        for axis, count in enumerate(x.avg_pool(kernel, stride, padding, 1, ceil_mode).shape[2:]):
            reach = (count - 1) * stride[axis] + kernel[axis]
            x = x.pad(axis + 2, padding[axis], kernel[axis] + stride[axis]).narrow(axis + 2, 0, reach)
        return x.avg_pool(kernel, stride) * (math.prod(kernel) / divisor)

    @lowers(f"_adaptive_avg_pool{axes}d")
    def adaptive_avg_pool(call: Call, x: Tensor, size: Sequence[Any]) -> Tensor:
        return batched(x, axes).adaptive_avg_pool(size)

    @lowers(f"avg_pool{axes}d_backward")
    def avg_pool_backward(call: Call, dy: Tensor, x: Tensor, *fields: Any) -> Tensor:
        return transposed(lambda x: avg_pool(call, x, *fields), x, dy)

    @lowers(f"_adaptive_avg_pool{axes}d_backward")
    def adaptive_avg_pool_backward(call: Call, dy: Tensor, x: Tensor) -> Tensor:
        return transposed(lambda x: adaptive_avg_pool(call, x, dy.shape[-axes:]), x, dy)


def transposed(linear: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor) -> Tensor:
    return pulled_back(linear, [x], dy)[0]


declare(2)
declare(3)
