"""PyTorch's symbolic integers as sizes."""

import functools
import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from .. import Graph, Size
from ..tensor import SizeLike
from .registry import Unsupported


def expression(value: Any) -> Any:
    """The SymPy of a symbolic number. Any other value is its own."""
    return value.node.expr if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) else value


def evaluator(symbols: Sequence[sympy.Symbol], formula: Any) -> Callable[..., Any]:
    """A function from the values of `symbols` to that of `formula`, which may be nested lists."""

    def source(part: Any) -> str:
        if isinstance(part, (list, tuple)):
            return f"({''.join(f'{source(item)}, ' for item in part)})"
        return PythonPrinter().doprint(sympy.sympify(part))

    return eval(f"lambda {', '.join(map(str, symbols))}: {source(formula)}", {"math": math, "torch": torch})


class Sizes:
    """The named sizes of one graph, and the formula in PyTorch's symbols that each stands for."""

    def __init__(self, graph: Graph, known: Container[sympy.Symbol]) -> None:
        self.graph = graph
        self.known = known
        self.formulas: dict[sympy.Expr, Size] = {}
        self.symbols: dict[sympy.Symbol, None] = {}

    def of(self, value: int | torch.SymInt) -> SizeLike:
        if isinstance(value, int):
            return value
        formula = expression(value)
        if any(symbol not in self.known for symbol in formula.free_symbols):
            raise Unsupported("it has a size that no tensor tells")
        self.symbols |= dict.fromkeys(sorted(formula.free_symbols, key=str))
        return self._converted(formula, value.node.shape_env)

    def _converted(self, formula: sympy.Expr, environment: Any) -> SizeLike:
        if formula.is_Integer:
            return int(formula)
        if all(arg.is_integer for arg in formula.args) and (combine := _combiner(formula, environment)):
            return functools.reduce(combine, (self._converted(arg, environment) for arg in formula.args))
        if environment.bound_sympy(formula).lower >= 0:
            return self._named(formula, environment)
        # A size is never negative, but a difference may be.
        above, below = (self._named(functions.Max(0, side), environment) for side in (formula, -formula))
        return above - below

    def _named(self, formula: sympy.Expr, environment: Any) -> Size:
        if formula not in self.formulas:
            hint = formula.xreplace(environment.backed_var_to_val)
            name = str(formula) if formula.is_Symbol else f"size{len(self.formulas)}"
            self.formulas[formula] = self.graph.size(name, int(hint) if hint.is_number else None)
        return self.formulas[formula]


def _combiner(formula: sympy.Expr, environment: Any) -> Callable[[Any, Any], Any] | None:
    """The same arithmetic on sizes, if they have it."""
    match formula:
        case sympy.Add():
            return operator.add
        case sympy.Mul():
            return operator.mul
        case sympy.Pow() | functions.PowByNatural() if formula.args[1].is_Integer and formula.args[1] > 0:
            return lambda base, power: math.prod([base] * power)
        case sympy.Min() | functions.Min():
            return Size.min
        case sympy.Max() | functions.Max():
            return Size.max
        case functions.FloorDiv() if environment.bound_sympy(formula.args[1]).lower > 0:
            return operator.floordiv
        case functions.Mod() | functions.PythonMod() if environment.bound_sympy(formula.args[1]).lower > 0:
            return operator.mod
    return None
