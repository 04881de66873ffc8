"""Element types."""

import enum
from typing import Any, TypeAlias

import numpy as np

from ._native import Error

DTypeLike: TypeAlias = Any
"""A `DType`, its name, or the dtype of NumPy, PyTorch, CuPy or JAX."""


class DType(enum.Enum):
    """The type of a tensor's elements. Its name is as in RON, and its value as in NumPy."""

    Bool = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    C64 = "complex64"
    C128 = "complex128"
    F8E4M3 = "float8_e4m3fn"
    F8E5M2 = "float8_e5m2"

    @staticmethod
    def of(dtype: DTypeLike) -> "DType":
        if isinstance(dtype, DType):
            return dtype
        name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.").lower()
        if name not in _BY_NAME:
            raise Error(f"{dtype!r} is not a dtype\n  help: use one of {', '.join(each.value for each in DType)}")
        return _BY_NAME[name]

    @property
    def is_float(self) -> bool:
        return "float" in self.value and not self.is_fp8

    @property
    def is_fp8(self) -> bool:
        return "float8" in self.value

    @property
    def is_complex(self) -> bool:
        return "complex" in self.value

    @property
    def real(self) -> "DType":
        """That of the parts of a complex number, and otherwise this one."""
        return {DType.C64: DType.F32, DType.C128: DType.F64}.get(self, self)

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__


_BY_NAME = {name: dtype for dtype in DType for name in (dtype.value, dtype.name.lower())}
