"""Operators in terms of other operators. Nearly all of these are PyTorch's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return None
    if name.startswith("_foreach_"):
        return functools.partial(_for_each, name.removeprefix("_foreach_"))
    if op in decomposition_table:
        return decomposition_table[op]
    viewed = getattr(getattr(aten, name.removesuffix("_copy"), None), op._overloadname.removesuffix("_copy"), None)
    if viewed is not None and viewed.is_view and viewed is not op:
        return viewed
    return op.decompose if op._can_decompose() else None


def _for_each(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """An optimiser's operator on lists, as the plain one on each of their members."""
    special: dict[str, Callable[..., torch.Tensor]] = {
        "addcmul": lambda x, a, b, value=1: x + value * a * b,
        "addcdiv": lambda x, a, b, value=1: x + value * a / b,
        "maximum": torch.clamp_min,
        "minimum": torch.clamp_max,
        "norm": torch.linalg.vector_norm,
        "zero": torch.zeros_like,
        "copy": aten.copy,
    }
    op = special.get(name) or getattr(torch, name, None)
    if op is None or (name.startswith("addc") and isinstance(args[-1], torch.Tensor)):
        raise ValueError("it has no plain form")
    count = len(next(arg for arg in args if isinstance(arg, list)))
    return [op(*(arg[at] if isinstance(arg, list) else arg for arg in args), **kwargs) for at in range(count)]
