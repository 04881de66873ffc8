"""Operators that make a tensor out of numbers."""

from typing import Any

import symfuse as sf
from symfuse import DType, Tensor

from ..registry import Call, lowers
from .common import operand


def filled(call: Call, value: Any) -> Tensor:
    return operand(value, call.dtype).broadcast_to(call.shape)


@lowers(
    "zeros zeros_like new_zeros zero _efficientzerotensor empty.memory_format empty_like empty_strided empty_permuted "
    "new_empty new_empty_strided prims.empty_strided prims.empty_permuted"
)
def zeros(call: Call, *_: Any) -> Tensor:
    return filled(call, 0)


@lowers("ones ones_like new_ones")
def ones(call: Call, *_: Any) -> Tensor:
    return filled(call, 1)


@lowers("full full_like new_full scalar_tensor fill.Scalar fill.Tensor prims.fill")
def full(call: Call, *arguments: Any) -> Tensor:
    return filled(call, arguments[-1])


@lowers("arange")
def count(call: Call, end: Any) -> Tensor:
    return arange(call, 0, end)


@lowers("arange.start arange.start_step")
def arange(call: Call, start: Any, _: Any, step: Any = 1) -> Tensor:
    if isinstance(start, (int, sf.Size)) and isinstance(step, int):
        return sf.arange(start + step * call.shape[0], start, step)
    dtype = DType.F64 if call.dtype.is_float else DType.I64
    return sf.arange(call.shape[0]).cast(dtype) * operand(step, dtype) + operand(start, dtype)


@lowers("prims.iota")
def iota(call: Call, _: Any, start: Any, step: Any) -> Tensor:
    return arange(call, start, None, step)


@lowers("eye eye.m")
def eye(call: Call, *_: Any) -> Tensor:
    return sf.eye(call.dtype, *call.shape)
