"""Determinants, distances and the cross product.

Other factorisations stay with PyTorch. Its operators report a singular matrix in a result, where ours would fail the run.
"""

import math
from typing import Any

import symfuse as sf
from symfuse import Tensor

from ..registry import Call, Unsupported, lowers
from .common import widened


def factors() -> Tensor:
    raise Unsupported("its gradient needs LAPACK's pivots")


@lowers("_linalg_det")
def det(_: Call, a: Tensor) -> list[Any]:
    return [a.det(), factors, factors]


@lowers("_linalg_slogdet")
def slogdet(_: Call, a: Tensor) -> list[Any]:
    return [*a.slogdet(), factors, factors]


def lengths(differences: Tensor, p: float) -> Tensor:
    if p == 0:
        return (differences != 0).sum(-1)
    return differences.abs().max(-1, initial=0) if p == math.inf else differences.norm(-1, ord=p)


@lowers("_cdist_forward")
def cdist(_: Call, x: Tensor, y: Tensor, p: float, __: Any) -> Tensor:
    return lengths(widened(x).unsqueeze(-2) - widened(y).unsqueeze(-3), p)


@lowers("_pdist_forward")
def pdist(call: Call, x: Tensor, p: float) -> Tensor:
    """The pairs `i < j` in row-major order. Counted from the end, row `r` starts at the `r`th triangular number."""
    count, pairs = x.shape[0], call.shape[0]
    from_end = pairs - 1 - sf.arange(pairs)
    row = (((8 * from_end + 1).cast(sf.F64).sqrt() - 1.0) / 2.0).cast(sf.I64)
    first, second = count - 2 - row, count - 1 - (from_end - row * (row + 1) // 2)
    return lengths(widened(x.take(first)) - widened(x.take(second)), p)


@lowers("linalg_cross")
def cross(_: Call, x: Tensor, y: Tensor, axis: int) -> Tensor:
    return x.roll(axis, -1) * y.roll(axis, 1) - x.roll(axis, 1) * y.roll(axis, -1)
