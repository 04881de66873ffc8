"""Operators that move elements and compute nothing."""

import math
from collections.abc import Sequence
from typing import Any

import symfuse as sf
from symfuse import Size, Tensor

from ...indexing import strided
from ..layout import dense_order, inverse
from ..registry import Call, Unsupported, lowers
from .common import along, at_least_1d, cast, operand


@lowers(
    "view _unsafe_view _reshape_alias squeeze squeeze.dim squeeze.dims unsqueeze alias detach lift_fresh "
    "prims.view_of prims.reshape prims.squeeze prims.collapse_view prims.collapse prims.split_dim"
)
def reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x if list(x.shape) == call.shape else x.reshape(call.shape)


@lowers("view.dtype prims.view_of_dtype")
def bitcast(call: Call, x: Tensor, _: Any) -> Tensor:
    return x.bitcast(call.dtype)


@lowers("expand")
def expand(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x.broadcast_to(call.shape)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Tensor, shape: Sequence[Any], axes: Sequence[int]) -> Tensor:
    extents = dict(zip(axes, x.shape, strict=True))
    return x.reshape([extents.get(axis, 1) for axis in range(len(shape))]).broadcast_to(call.shape)


@lowers("permute prims.transpose")
def permute(_: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.permute(axes)


@lowers("transpose.int t")
def transpose(_: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return x if x.ndim < 2 else x.transpose(first, second)


def position(index: Any, extent: Any) -> Any:
    """`index`, which may count from the end, as one from the start. A size that may be negative counts so when it is."""
    is_negative = Size.min(Size.max(-index, 0), 1)
    return index + is_negative * extent


def sliced(start: Any, extent: Any) -> Any:
    return 0 if start is None else Size.min(Size.max(position(start, extent), 0), extent)


@lowers("slice.Tensor")
def slice_(call: Call, x: Tensor, axis: int, start: Any, _: Any, step: int) -> Tensor:
    length = call.shape[axis]
    if length == x.shape[axis] and step == 1:
        return x
    first = sliced(start, x.shape[axis])
    return x.narrow(axis, first, length) if step == 1 else x.slice(axis, first, None, step).narrow(axis, 0, length)


@lowers("select.int")
def select(_: Call, x: Tensor, axis: int, index: Any) -> Tensor:
    return x.narrow(axis, position(index, x.shape[axis]), 1).squeeze(axis)


@lowers("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def split(call: Call, x: Tensor, _: Any, axis: int) -> list[Tensor]:
    return x.split(axis, [call.shape_of(part)[axis] for part in call.results])


@lowers("unbind.int")
def unbind(call: Call, x: Tensor, axis: int) -> list[Tensor]:
    return [x.at(axis, index) for index in range(len(call.results))]


@lowers("cat prims.cat")
def cat(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    # An empty vector may stand among tensors of any shape.
    return sf.concat([cast(x, call.dtype) for x in tensors if 0 not in x.shape], axis)


@lowers("stack")
def stack(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    return sf.stack([cast(x, call.dtype) for x in tensors], axis)


@lowers("flip prims.rev")
def flip(_: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.flip(axes) if x.ndim and axes else x


@lowers("roll")
def roll(call: Call, x: Tensor, shifts: Sequence[Any], axes: Sequence[int]) -> Tensor:
    if not axes:
        return x.reshape([-1]).roll(0, shifts[0]).reshape(call.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = at_least_1d(x).roll(axis, shift)
    return x


@lowers("repeat")
def repeat(_: Call, x: Tensor, counts: Sequence[Any]) -> Tensor:
    return x.tile(counts)


@lowers("diagonal")
def diagonal(_: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return x.diagonal(offset, first, second)


@lowers("tril")
def tril(_: Call, x: Tensor, offset: Any) -> Tensor:
    return x.tril(offset)


@lowers("triu")
def triu(_: Call, x: Tensor, offset: Any) -> Tensor:
    return x.triu(offset)


@lowers("unfold")
def unfold(call: Call, x: Tensor, axis: int, size: Any, step: Any) -> Tensor:
    x = at_least_1d(x)
    axis %= x.ndim
    starts = sf.arange((x.shape[axis] - size) // step + 1) * step
    windows = x.take(starts[:, None] + sf.arange(size), axis)
    return windows.permute([*range(axis + 1), *range(axis + 2, windows.ndim), axis + 1])


def in_memory(call: Call, x: Tensor, offset: Any) -> tuple[list[int], Any]:
    """The order in memory of the axes of the first argument, and how far into it a position in its storage is."""
    base = call.args[0]
    order = dense_order(x.shape, [*map(call.size, base.stride())])
    if order is None:
        raise Unsupported("it may reach between the elements of its input")
    return order, 0 if offset is None else offset - call.size(base.storage_offset())


@lowers("as_strided prims.as_strided")
def as_strided(call: Call, x: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    order, offset = in_memory(call, x, offset)
    return strided(x.permute(order).reshape([-1]), shape, strides, offset)


@lowers("as_strided_scatter")
def as_strided_scatter(call: Call, x: Tensor, values: Tensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    order, offset = in_memory(call, x, offset)
    stored, values = x.permute(order), cast(values, x.dtype)
    flat, written_order = stored.reshape([-1]), dense_order(shape, strides)
    if written_order is not None and math.prod(shape) == flat.shape[0]:
        flat = values.permute(written_order)
    else:
        flat = flat.scatter([strided(sf.arange(flat.shape[0]), shape, strides, offset)], values)
    return flat.reshape(stored.shape).permute(inverse(order))


def padded(x: Tensor, pads: Sequence[Any], pad: Any) -> Tensor:
    """`pads` are before and after each axis, from the last. A negative one cuts."""
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), pads[::2], pads[1::2], strict=False):
        length = x.shape[axis] + before + after
        if (before, after) != (0, 0):
            x = pad(x, axis, Size.max(before, 0), Size.max(after, 0))
            x = x if x.shape[axis] == length else x.narrow(axis, Size.max(-before, 0), length)
    return x


@lowers("constant_pad_nd")
def constant_pad(_: Call, x: Tensor, pads: Sequence[Any], value: Any) -> Tensor:
    if isinstance(value, (int, float)) and value == 0:
        return padded(x, pads, sf.pad)
    is_inside = padded(sf.ones(sf.BOOL, x.shape), pads, sf.pad)
    return is_inside.where(padded(x, pads, sf.pad), operand(value, x.dtype))


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(_: Call, x: Tensor, pads: Sequence[Any]) -> Tensor:
    return padded(x, pads, sf.pad_reflect)


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(_: Call, x: Tensor, pads: Sequence[Any]) -> Tensor:
    return padded(x, pads, sf.pad_edge)


@lowers("slice_scatter")
def slice_scatter(call: Call, x: Tensor, values: Tensor, axis: int, start: Any, _: Any, step: int) -> Tensor:
    extent, count = x.shape[axis], values.shape[axis]
    values, first = cast(values, x.dtype), sliced(start, x.shape[axis])
    if count == 0 or count == extent:
        return values if count == extent else x
    if step == 1:
        return x.write_slice(axis, sf.size_value(sf.I64, first), values)
    ahead = sf.arange(extent) - first
    is_written = (ahead >= 0) & (ahead % step == 0) & (ahead < count * step)
    return along(is_written, axis, x.ndim).where(
        values.take((ahead // step).clip(0, operand(count - 1, sf.I64)), axis), x
    )


@lowers("slice_backward")
def slice_backward(call: Call, dy: Tensor, _: Any, axis: int, start: Any, __: Any, step: int) -> Tensor:
    if step != 1 or 0 in dy.shape:
        raise Unsupported("its slice has gaps")
    before = sliced(start, call.shape[axis])
    return dy.pad(axis, before, call.shape[axis] - dy.shape[axis] - before)


@lowers("select_backward")
def select_backward(call: Call, dy: Tensor, _: Any, axis: int, index: Any) -> Tensor:
    return slice_backward(call, dy.unsqueeze(axis), None, axis, position(index, call.shape[axis]), None, 1)


@lowers("select_scatter")
def select_scatter(call: Call, x: Tensor, values: Tensor, axis: int, index: Any) -> Tensor:
    return slice_scatter(call, x, values.unsqueeze(axis), axis, index, None, 1)


@lowers("diagonal_scatter")
def diagonal_scatter(_: Call, x: Tensor, values: Tensor, offset: int, first: int, second: int) -> Tensor:
    if 0 in values.shape:
        return x
    rows, columns = (along(sf.arange(x.shape[axis]), axis, x.ndim) for axis in (first, second))
    others = [axis for axis in range(x.ndim) if axis not in (first % x.ndim, second % x.ndim)]
    picks = [along(sf.arange(x.shape[axis]), axis, x.ndim) for axis in others]
    on_diagonal = rows.minimum(columns).minimum(operand(values.shape[-1] - 1, sf.I64))
    return (columns - rows == offset).where(cast(values, x.dtype).gather([*picks, on_diagonal]), x)
