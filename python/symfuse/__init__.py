"""Compiles tensor programs to fused CUDA kernels. `docs/python.md` is the manual."""

import sys

from . import _native, tensor  # noqa: F401  the modules refer to each other, and this one must start
from ._native import Array, Error, Fault, Report, Size, World
from ._operations import *
from .control import associative_scan, cond, scan, vmap, while_loop
from .dtype import DType
from .graph import Graph, load
from .program import Program
from .tensor import Tensor
from .tracing import Function, jit

__version__: str = _native.VERSION

BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128, F8E4M3, F8E5M2 = DType

# The operations are left out, since `from symfuse import *` would hide `sum`, `max` and other built-in names.
__all__ = [
    "Array",
    "DType",
    "Error",
    "Fault",
    "Function",
    "Graph",
    "Program",
    "Report",
    "Size",
    "Tensor",
    "World",
    "associative_scan",
    "cond",
    "jit",
    "load",
    "scan",
    "vmap",
    "while_loop",
]

_native.search_site_packages([folder for folder in sys.path if folder.endswith("-packages")])
