"""Graphs, and applying an operation to one."""

from __future__ import annotations

import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType, MappingProxyType
from typing import Any

import numpy as np

from . import _native, arrays, program, tensor
from ._native import Error, Report, Size, World
from .dtype import DType, DTypeLike

NO_NAMES: Mapping[str, Any] = MappingProxyType({})

_PACKAGE = os.path.dirname(__file__) + os.sep
_entered: ContextVar[tuple[Graph, ...]] = ContextVar("entered", default=())


class Graph:
    """A computation on tensors. Inside `with Graph() as g:`, the operations that take no tensor add to it.

    An operation that raises leaves the graph as it was.
    """

    def __init__(self) -> None:
        self.native = _native.Graph()
        self.weights: dict[str, Any] = {}
        """Values for its weights and variables, which `compile` and `save` take along."""
        self.blamed: tuple[str, int] | None = None
        """The file and line to credit operations to, in the place of their caller's."""
        self._measured = itertools.count(1)

    def __enter__(self) -> Graph:  # noqa: PYI034  `Self` is not in Python 3.10
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def size(self, name: str, hint: int | None = None) -> Size:
        """The size called `name`. The kernels are tuned for the value `hint`, and work for any."""
        if hint is not None:
            self.native.hint(name, hint)
        return Size(name)

    def unused_size_name(self) -> str:
        return f"measured_{next(self._measured)}"

    def output(self, name: str, value: tensor.Tensor) -> None:
        """Makes `value` a result of each run."""
        if not isinstance(value, tensor.Tensor):
            raise TypeError(f"the output {name!r} must be a tensor, not {type(value).__name__}")
        self.native.output(name, value.native)

    def compile(self, device: str = "best", world: World | None = None, **options: Any) -> program.Program:
        """The program for `cuda`, `cuda:N`, `emulated`, `cpu` or `best`. The options are those of Rust's `Options`.

        With a `world` every rank must call it, and `cuda` and `best` are the rank's own GPU.
        """
        compiled = program.Program(self.native.compile(device, json.dumps(options), world))
        for name, value in self.weights.items():
            compiled.set(name, value)
        return compiled

    def explain(self, sizes: Mapping[str, int] = NO_NAMES, arch: int = 90, **options: Any) -> Report:
        """The plan for a typical GPU of the architecture `arch`, which need not be there. Other sizes take their hints."""
        return self.native.explain(arch, json.dumps(options), dict(sizes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as RON, with its weights in a safetensors file beside that."""
        self.native.save(path, {name: arrays.compact(value) for name, value in self.weights.items()})

    def build(
        self,
        path: str | os.PathLike[str],
        bounds: Mapping[str, Iterable[int]] | None = None,
        arch: Iterable[str] = ("sm_90",),
        **options: Any,
    ) -> None:
        """Compiles it for the listed values of each size, to a file for `Program.from_file`. The weights go beside that.

        Each of `arch` is an architecture, which needs no GPU, or else a device.
        """
        listed = {name: list(values) for name, values in (bounds or {}).items()}
        weights = {name: arrays.compact(value) for name, value in self.weights.items()}
        self.native.build(path, [arch] if isinstance(arch, str) else list(arch), listed, json.dumps(options), weights)


def load(path: str | os.PathLike[str], dtype: DTypeLike = None, sizes: Mapping[str, int] = NO_NAMES) -> Graph:
    """The graph in a `.ron` or `.onnx` file, with its weights. A model may be imported in a half, or at fixed sizes."""
    graph = Graph()
    if os.fspath(path).lower().endswith(".onnx"):
        half = None if dtype is None else DType.of(dtype).name
        graph.native, graph.weights = _native.Graph.load_onnx(path, half, dict(sizes))
    elif dtype is not None or sizes:
        raise Error(
            "`dtype` and `sizes` apply to ONNX models\n  help: to fix a RON graph's sizes, compile with `pinned`"
        )
    else:
        graph.native, graph.weights = _native.Graph.load_ron(path)
    return graph


def apply(operation: str, /, **fields: Any) -> list[tensor.Tensor]:
    """Applies the operation that RON calls `operation` in the graph of its tensors, or else in the one that is entered."""
    graph = next(_graphs_of(fields), None)
    if graph is None:
        if not _entered.get():
            raise Error(
                f"{operation} has no graph to go in\n  help: call it inside `with symfuse.Graph():` or `@symfuse.jit`"
            )
        graph = _entered.get()[-1]
    at = graph.blamed or _caller()
    bodies = {name: value for name, value in fields.items() if name in ("body", "then", "otherwise")}
    fields = {name: _spelled(name, value, graph) for name, value in fields.items() if name not in bodies}
    if operation == "Constant" and isinstance(fields["values"], _native.Tensor):
        array = tensor.Tensor(graph, fields["values"])
        return [array.cast(fields["dtype"] or array.dtype).reshape(fields["shape"] or array.shape)]
    if not bodies:
        results = graph.native.apply(operation, fields, at)
    else:
        with graph:
            results = graph.native.apply_with_body(
                operation, lambda field: [it.native for it in bodies[field]()], fields, at
            )
    return [tensor.Tensor(graph, result) for result in results]


def _graphs_of(value: Any) -> Iterator[Graph]:
    if isinstance(value, tensor.Tensor):
        yield value.graph
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _graphs_of(item)


def _caller() -> tuple[str, int]:
    """The innermost line that is not this package's."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _spelled(field: str, value: Any, graph: Graph) -> Any:
    """`value` as the extension takes it for `field`."""
    if isinstance(value, tensor.Tensor):
        return value.native
    if value is None:
        return None
    if field in ("range", "ranges") and not isinstance(value, str):
        pairs = np.asarray(value, float).tolist()
        return str(tuple(pairs) if field == "range" else [tuple(pair) for pair in pairs])
    if isinstance(value, (list, tuple, range)):
        return [_spelled(field, item, graph) for item in value]
    if field in ("dtype", "dtypes"):
        return DType.of(value).name
    if isinstance(value, (bool, int, float, str, Size)):
        return value
    if isinstance(value, Mapping):
        return {name: _spelled(field, item, graph) for name, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if arrays.is_array(value):
        return graph.native.apply("Constant", {"values": arrays.compact(value)}, graph.blamed or _caller())[0]
    return value
