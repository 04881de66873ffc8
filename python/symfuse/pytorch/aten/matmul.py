"""Products of matrices and vectors."""

from typing import Any

import symfuse as sf
from symfuse import Tensor

from ..registry import Call, lowers
from .common import cast, computed_as, operand


@lowers("mm bmm mv dot vdot mm.dtype bmm.dtype _int_mm")
def matmul(call: Call, x: Tensor, y: Tensor, *_: Any) -> Tensor:
    return cast(x, call.dtype) @ cast(y, call.dtype)


@lowers("addmm baddbmm addmv")
def addmm(call: Call, addend: Tensor, x: Tensor, y: Tensor, beta: Any, alpha: Any) -> Tensor:
    is_plain = all(isinstance(factor, (int, float)) and factor == 1 for factor in (alpha, beta))
    if is_plain and y.ndim == 2 and addend.shape == y.shape[1:] and call.dtype.is_float:
        return x.linear(y.mT, addend)
    dtype = computed_as(call.dtype)
    product = cast(x, dtype) @ cast(y, dtype)
    if is_plain:
        return product + cast(addend, dtype)
    product = product * operand(alpha, dtype)
    # With no share, the addend is not read, and its NaNs do not count.
    return (
        product
        if isinstance(beta, (int, float)) and beta == 0
        else product + cast(addend, dtype) * operand(beta, dtype)
    )


@lowers("addbmm")
def addbmm(call: Call, addend: Tensor, x: Tensor, y: Tensor, beta: Any, alpha: Any) -> Tensor:
    terms = x.shape[0] * x.shape[2]
    return addmm(
        call, addend, x.permute([1, 0, 2]).reshape([x.shape[1], terms]), y.reshape([terms, y.shape[2]]), beta, alpha
    )


@lowers("_trilinear")
def trilinear(_: Call, *arguments: Any) -> Tensor:
    """The product of three tensors, each given new axes, summed over some."""
    tensors, new_axes, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].ndim + len(new_axes[0])

    def letters(absent: Any) -> str:
        return "".join(chr(ord("a") + axis) for axis in range(rank) if axis not in [it % rank for it in absent])

    return sf.einsum(f"{','.join(map(letters, new_axes))}->{letters(summed)}", tensors)
