"""Spells one use of an operator in symfuse's operations: by its own lowering, or else by PyTorch's decomposition of it.

Operators are decomposed here rather than by AOTAutograd. So results keep the strides and the aliasing of the operator
that the user called, and if any piece cannot be lowered, PyTorch runs that operator whole.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import symfuse as sf

from . import aten  # noqa: F401  it fills `LOWERINGS`
from .decompositions import decomposition_of
from .registry import COMPLEX_LOWERINGS, COUNTS, LOWERINGS, Call, Unsupported
from .symbols import Sizes

_IMPLIED_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# A cast to FP8 saturates, and PyTorch's does not.
_DTYPES = {getattr(torch, dtype.value) for dtype in sf.DType if not dtype.is_fp8}


class Operand:
    """An argument of an operator: what PyTorch knows of it, and its value in the graph."""

    def __init__(self, fake: Any, value: Any) -> None:
        self.fake = fake
        self.value = value


def require_plain(fake: torch.Tensor) -> None:
    if fake.layout != torch.strided or fake.is_nested:
        raise Unsupported("its tensors are not plain strided ones")
    if fake.dtype not in _DTYPES or fake.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"it has a tensor of {fake.dtype} on {fake.device.type}")


class Lowerer:
    def __init__(self, sizes: Sizes, fake_mode: Any) -> None:
        self.sizes = sizes
        self.fake_mode = fake_mode
        self.has_convolutions = False
        self._decomposing: list[Any] = []

    def lower(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
        """The value of `op`, or a list of them. Its tensors are `Operand`s, and `results` are its fake ones."""
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor):
                require_plain(result)
        if kwargs.get("generator") is not None:
            raise Unsupported("it has a generator of its own")
        call = Call([], results, self.sizes.of)
        if isinstance(results, torch.Tensor) and 0 in call.shape:
            return sf.zeros(call.dtype, call.shape)
        ordered = _in_schema_order(op, args, kwargs)
        call.args = _each(ordered, lambda it: it.fake if isinstance(it, Operand) else it)
        lowerings = COMPLEX_LOWERINGS if any(map(_is_complex, tree_leaves([call.args, results]))) else LOWERINGS
        if op not in lowerings:
            return self._decompose(op, args, kwargs, call)
        try:
            values = lowerings[op](call, *_each(ordered, self._value))
        except Unsupported:
            if decomposition_of(op) is None:
                raise
            return self._decompose(op, args, kwargs, call)
        self.has_convolutions |= "convolution" in op.name()
        return _conformed(values, results, call)

    def count(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> sf.Tensor:
        """The length of the results of `op`, which depends on data."""
        return COUNTS[op](*_each(_in_schema_order(op, args, kwargs), self._value))

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, (torch.SymFloat, torch.SymBool)):
            raise Unsupported("it computes with a symbolic float")
        if isinstance(argument, torch.SymInt):
            return self.sizes.of(argument)
        return argument.value if isinstance(argument, Operand) else argument

    def _decompose(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call) -> Any:
        decomposition = decomposition_of(op)
        if decomposition is None or op in self._decomposing or _DEPENDS_ON_DATA.intersection(op.tags):
            raise Unsupported(f"it needs {op}" if self._decomposing else "it has no lowering")
        recorder = _Recorder(self)
        self._decomposing.append(op)
        try:
            with self.fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
                args, kwargs = _each([args, dict(kwargs)], recorder.admit)
                with recorder:
                    results = decomposition(*args, **kwargs)
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as failure:
            raise Unsupported(f"its decomposition fails: {str(failure).partition(chr(10))[0]}") from failure
        finally:
            self._decomposing.pop()
        if results is NotImplemented:
            raise Unsupported("its decomposition does not apply")
        return _conformed(_each(results, recorder.value), call.results, call)


class _Recorder(TorchDispatchMode):
    """Lowers each operator that a decomposition calls."""

    def __init__(self, lowerer: Lowerer) -> None:
        super().__init__()
        self.lowerer = lowerer
        self.operands: dict[int, Operand] = {}
        self.unshared: set[int] = set()
        """The tensors that the decomposition has made and not viewed, and so may change in place."""

    def admit(self, argument: Any) -> Any:
        if not isinstance(argument, Operand):
            return argument
        if not isinstance(argument.fake, torch.Tensor):
            raise Unsupported("it computes with a symbolic float")
        fake = argument.fake.detach()
        self.operands[id(fake)] = Operand(fake, argument.value)
        return fake

    def operand(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if id(argument) in self.operands:
            return self.operands[id(argument)]
        constant = argument.constant if isinstance(argument, FakeTensor) else argument
        if constant is None:
            raise Unsupported("its decomposition makes a tensor out of sight")
        return Operand(argument, constant_of(constant))

    def value(self, result: Any) -> Any:
        return self.operand(result).value if isinstance(result, torch.Tensor) else result

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _DEPENDS_ON_DATA.intersection(op.tags) and op not in LOWERINGS:
            raise Unsupported(f"it needs {op}")
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        results = op(*args, **kwargs)
        fakes = [results] if isinstance(results, torch.Tensor) else tree_leaves(results)
        if not any(isinstance(fake, torch.Tensor) for fake in fakes):
            return results
        values = self.lowerer.lower(op, _each(args, self.operand), _each(kwargs, self.operand), results)
        for fake, value in zip(fakes, values if isinstance(values, list) else [values], strict=True):
            self.operands[id(fake)] = Operand(fake, value() if callable(value) else value)
        if op.is_view:
            self.unshared.discard(id(args[0]))
        else:
            self.unshared.update(map(id, fakes))
        return results

    def _in_place(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"))
        if id(args[0]) not in self.unshared or packet is op.overloadpacket or torch.Tag.inplace_view in op.tags:
            raise Unsupported(f"it needs {op}")
        with self:
            changed = packet(*args, **kwargs).to(args[0].dtype)
        self.operands[id(args[0])] = Operand(args[0], self.value(changed))
        return args[0]


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, torch.Tensor) and value.is_complex())


def constant_of(real: torch.Tensor) -> sf.Tensor:
    require_plain(real)
    with torch.utils._python_dispatch._disable_current_modes():
        return sf.constant(real)


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with each leaf changed. Its sequences become lists."""
    if isinstance(value, (list, tuple)):
        return [_each(item, change) for item in value]
    if isinstance(value, dict):
        return {name: _each(item, change) for name, item in value.items()}
    return change(value)


def _in_schema_order(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [
        args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(op._schema.arguments)
        if not (parameter.kwarg_only and parameter.name in (*_IMPLIED_BY_THE_RESULT, "generator"))
    ]


def _conformed(value: Any, fake: Any, call: Call) -> Any:
    """`value` with the dtype and the very sizes of `fake`."""
    if isinstance(fake, (list, tuple)):
        return [_conformed(each, its, call) for each, its in zip(value, fake, strict=True)]
    if not isinstance(fake, torch.Tensor):
        return None
    if callable(value):
        return lambda: _conformed(value(), fake, call)
    dtype, shape = sf.DType.of(fake.dtype), call.shape_of(fake)
    if value is None or 0 in shape:
        return sf.zeros(dtype, shape)
    if list(value.shape) != shape:
        extents = [extent for extent in shape if extent != 1]
        value = (
            value.expect_shape(shape)
            if value.ndim == len(shape)
            else value.squeeze().expect_shape(extents).reshape(shape)
        )
    return value if value.dtype is dtype else value.cast(dtype)
