"""The lowerings of ATen's operators, by family. `registry.lowers` says how to add one."""

from . import attention, convolution, creation, elementwise, indexing, matmul, norms, pooling, random, reductions, views

__all__ = [
    "attention", "convolution", "creation", "elementwise", "indexing", "matmul", "norms", "pooling", "random",
    "reductions", "views",
]  # fmt: skip
