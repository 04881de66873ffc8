"""Strides. Every tensor of ours is row-major, so another order in memory is a permutation of its axes."""

from collections.abc import Sequence

import torch

from .. import Size
from ..tensor import SizeLike


def dense_order(shape: Sequence[SizeLike], strides: Sequence[SizeLike]) -> list[int] | None:
    """The axes from the slowest to the fastest, if the elements fill a stretch of memory with no gap or overlap."""
    if 0 in shape:
        return list(range(len(shape)))
    pending = [axis for axis, extent in enumerate(shape) if extent != 1]
    order: list[int] = []
    stride: SizeLike = 1
    # PyTorch takes an extent that may be 0 for 1 here. There are no elements where the two differ.
    stride_if_empty: SizeLike = 1
    while pending:
        axis = next((axis for axis in reversed(pending) if strides[axis] in (stride, stride_if_empty)), None)
        if axis is None:
            return None
        pending.remove(axis)
        order.insert(0, axis)
        stride, stride_if_empty = stride * shape[axis], strides[axis] * Size.max(shape[axis], 1)
    # Axes of one element keep their places, which spares a view.
    moved = iter(order)
    return [axis if extent == 1 else next(moved) for axis, extent in enumerate(shape)]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def restrided(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """`x` with these `strides` and at an aligned address. It is copied, on its device, unless it is so already."""
    agrees = all(extent <= 1 or has == wanted for extent, has, wanted in zip(x.shape, x.stride(), strides, strict=True))
    if x.numel() == 0 or (agrees and x.data_ptr() % 16 == 0):
        return x
    copy = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    # Elements that share memory are equal, so the first of each run does for all.
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    copy[once] = x[once]
    return copy
