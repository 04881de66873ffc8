"""Cuts a graph of ATen operators into our parts, and what PyTorch runs between them.

Operators are taken in order. Each joins the open part of its device if it can be lowered. A part is closed when anything
outside it needs one of its values, and only then does that value become an output.

A view never crosses the border of a part. Each side makes its own from the base, so ours fuse, and PyTorch's alias as
they would have.
"""

import functools
import operator
import re
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

import symfuse as sf

from .freezing import foldable_convolution, folded_arguments
from .fx import base_of, is_view, mutated_inputs
from .lowering import Operand, constant_of, require_plain
from .part import Part
from .registry import COUNTS, Unsupported, operators
from .saved import ONLY_SAVED
from .settings import Settings
from .symbols import evaluator, expression

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZE_QUERIES = set(operators("sym_size.int sym_stride.int sym_numel sym_storage_offset"))
_SCALAR_CHECKS = set(operators("_assert_scalar sym_constrain_range sym_constrain_range_for_size"))
_BY_STORAGE = set(operators("as_strided as_strided_copy as_strided_scatter"))
_TRANSFERS = set(operators("_to_copy copy copy_ prims.device_put"))
_MAX_CONSTANT_ELEMENTS = 64
_LAST_FRAME = re.compile(r'File "([^"]+)", line (\d+)(?!.*File ")', re.DOTALL)


class Partitioner:
    def __init__(
        self, module: GraphModule, settings: Settings, frozen: Collection[int], strides_are_guarded: bool
    ) -> None:
        self.module = module
        self.settings = settings
        self.strides_are_guarded = strides_are_guarded
        self.fallbacks: dict[str, str] = {}
        """The operators that PyTorch computes, each with a reason."""

        self.outer = Graph()
        """What PyTorch runs. It takes a list, and empties it."""
        self.emitted: dict[Node, Node] = {}
        self.symbols: dict[sympy.Symbol, Any] = {}
        """For each of PyTorch's symbols, its node in `outer`, or a tensor's with the method and the axis that tell it."""
        self.parts: list[Part] = []
        self.open: dict[torch.device, Part] = {}
        self.owners: dict[Node, Part] = {}
        self.portable: set[Node] = set()
        """The nodes that any part computes for itself: views, and what depends on no tensor but a small constant."""

        placeholders = module.graph.find_nodes(op="placeholder")
        self.fake_mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
        self.mutated = set(mutated_inputs(module.graph))
        self.frozen = {placeholders[position] for position in frozen} - self.mutated
        self.saved = {node for node in placeholders if node.meta.get(ONLY_SAVED)}
        arguments = self.outer.placeholder("arguments")
        for position, node in enumerate(placeholders):
            self._note(node, self.outer.call_function(operator.getitem, (arguments, position)))
        self.outer.call_method("clear", (arguments,))
        for node in module.graph.nodes:
            if node.op != "placeholder":
                self._take(node)

    def finish(self) -> GraphModule:
        """Compiles the parts, and returns the module that calls them."""
        for part in self.parts:
            assert part.call is not None
            (arguments,) = part.call.all_input_nodes
            if part.outputs or part.updated:
                saved = (self.emitted[node] for node in self.saved)
                transient = {it for it in saved if arguments in it.users and max(it.users) is arguments}
                part.call.target = _as_function(part.compile(self.settings, transient))
            else:
                self.outer.erase_node(part.call)
                self.outer.erase_node(arguments)
        return GraphModule(self.module, self.outer)

    def _take(self, node: Node) -> None:
        if node.op == "output":
            map_arg(node.args, self._in_pytorch)
            self._close_all()
            self._emit(node)
        elif node.op != "call_function" or node.target in _SCALAR_CHECKS:
            self._emit(node)
        elif node.target is operator.getitem:
            self._take_element(node)
        elif not (node.target is aten._assert_tensor_metadata.default or self._is_scalar_arithmetic(node)):
            try:
                self._lower(node)
            except (Unsupported, sf.Error) as refusal:
                if not (is_view(node) or _is_transfer(node) or node.target is aten.copy_.default):
                    self.fallbacks.setdefault(str(node.target), str(refusal).partition("\n")[0])
                if node.is_impure(impure_random=False):
                    self._close_all()
                self._emit(node)

    def _is_scalar_arithmetic(self, node: Node) -> bool:
        """Such a node is emitted if and when it is needed."""
        is_python = not isinstance(node.target, torch._ops.OperatorBase)
        is_number = isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))
        return node.target in _SIZE_QUERIES or (is_python and is_number)

    def _take_element(self, node: Node) -> None:
        whole = node.all_input_nodes[0]
        if whole in self.portable:
            self.portable.add(node)
        if whole in self.owners:
            self.owners[node] = self.owners[whole]
        elif whole not in self.portable:
            self._emit(node)

    def _lower(self, node: Node) -> None:
        results = [it for it in tree_leaves(node.meta.get("val")) if isinstance(it, torch.Tensor)]
        if not isinstance(node.target, torch._ops.OpOverload) or not results or _is_transfer(node):
            raise Unsupported("it has no lowering")
        if node.target in _BY_STORAGE and base_of(node.all_input_nodes[0]) not in self.owners:
            raise Unsupported("only PyTorch knows what lies around its input")
        device = results[0].device
        if node.target in COUNTS and (new := self._new_symbols(results)):
            self._measure(self._open_part(device), node, *new)
        part = self._open_part(device)
        with part.graph:
            if node.target is aten.copy_.default:
                self._update(part, node)
                return
            self._compute(part, node)
            # An element that cannot be lowered must be known of now, while the whole can still be left to PyTorch.
            for user in node.users:
                if user.target is operator.getitem:
                    self._compute(part, user)
        if is_view(node) or self._is_made_from_nothing(node):
            self.portable.add(node)
        if not is_view(node):
            self.owners[node] = part

    def _open_part(self, device: torch.device) -> Part:
        if device not in self.open:
            self.open[device] = Part(device, self.symbols, self.fake_mode)
        return self.open[device]

    def _new_symbols(self, results: list[torch.Tensor]) -> set[sympy.Symbol]:
        extents = [sympy.sympify(expression(extent)) for result in results for extent in result.shape]
        return {extent for extent in extents if extent.is_Symbol and extent not in self.symbols}

    def _measure(self, part: Part, node: Node, symbol: sympy.Symbol) -> None:
        """Ends `part` with the length of the results of `node`, which PyTorch reads back as the value of `symbol`."""
        with part.graph:
            args, kwargs = map_arg((node.args, node.kwargs), functools.partial(self._operand, part))
            count = part.lowerer.count(node.target, args, kwargs)
        with self.fake_mode:
            fake = torch.empty((), dtype=torch.int64, device=part.device)
        position = part.output(f"{node.name}_count", count, fake)
        self._close(part)
        stored = self.outer.call_function(operator.getitem, (part.call, position))
        self.symbols[symbol] = self.outer.call_method("item", (stored,))

    def _is_made_from_nothing(self, node: Node) -> bool:
        tensors = [it for it in node.all_input_nodes if isinstance(it.meta.get("val"), torch.Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        return not is_random and all(self._small_constant(it) is not None for it in tensors)

    def _small_constant(self, node: Node) -> torch.Tensor | None:
        constant: Any = operator.attrgetter(node.target)(self.module) if node.op == "get_attr" else None
        is_small = type(constant) is torch.Tensor and constant.numel() <= _MAX_CONSTANT_ELEMENTS
        return constant if is_small and all(it.target is aten.lift_fresh_copy.default for it in node.users) else None

    def _update(self, part: Part, node: Node) -> None:
        target, value = node.args[:2]
        if target.op != "placeholder" or any(user.op != "output" for user in node.users):
            raise Unsupported("it writes to a tensor that is read again")
        self._value(part, target)
        part.update(target, self._value(part, value))
        self.emitted[node] = self.emitted[target]

    def _compute(self, part: Part, node: Node) -> None:
        if isinstance(node.meta.get("val"), torch.Tensor) and not is_view(node):
            require_plain(node.meta["val"])
            part.layout(node.meta["val"])  # the part must be given the symbols of any result that it may come to store
        if node.target is operator.getitem:
            element = self._value(part, node.args[0])[node.args[1]]
            part.values[node] = element() if callable(element) else element
            return
        operands_of = functools.partial(map_arg, fn=functools.partial(self._operand, part))
        args, kwargs = operands_of((node.args, node.kwargs))
        part.graph.blamed = _source_line(node)
        convolution = foldable_convolution(node, self.frozen)
        if convolution is not None and self.owners.get(convolution) is part:
            args = folded_arguments(convolution, node, operands_of)
            part.values[node] = [part.lowerer.lower(convolution.target, args, {}, convolution.meta["val"])]
        else:
            part.values[node] = part.lowerer.lower(node.target, args, kwargs, node.meta["val"])

    def _operand(self, part: Part, node: Node) -> Any:
        fake = node.meta.get("val")
        if isinstance(fake, (torch.SymInt, int, float)):
            return fake
        if not isinstance(fake, (torch.Tensor, *_SYMBOLIC)):
            raise Unsupported(f"it takes a {type(fake).__name__}")
        return Operand(fake, self._value(part, node))

    def _value(self, part: Part, node: Node) -> Any:
        """The value of `node` in the graph of `part`."""
        if node in part.values:
            return part.values[node]
        if node in self.portable:
            self._compute(part, node)
        elif (constant := self._small_constant(node)) is not None:
            part.values[node] = constant_of(constant)
        else:
            part.values[node] = self._declare(part, node)
        return part.values[node]

    def _declare(self, part: Part, node: Node) -> sf.Tensor:
        fake, argument = node.meta["val"], self._in_pytorch(node)
        if not isinstance(fake, torch.Tensor) or fake.device != part.device:
            argument = self.outer.call_function(_moved, (argument, part.device))
            with self.fake_mode:
                dtype = fake.dtype if isinstance(fake, torch.Tensor) else _dtype_of_number(fake)
                fake = torch.empty(getattr(fake, "shape", ()), dtype=dtype, device=part.device)
        is_guarded = self.strides_are_guarded and node.op == "placeholder"
        if fake.is_neg() or fake.is_conj() or (fake.is_complex() and not is_guarded):
            if node in self.mutated:
                raise Unsupported("it writes to a tensor that is conjugated or negated lazily")
            argument, is_guarded = self.outer.call_function(_resolved, (argument,)), False
        is_fixed = all(isinstance(size, int) for size in (*fake.shape, *fake.stride()))
        role = sf.variable if node in self.mutated else sf.weight if node in self.frozen and is_fixed else sf.input
        return part.declare(node, argument, fake, role, not is_guarded)

    def _in_pytorch(self, node: Node) -> Node:
        """The node of `outer` that has the value of `node`."""
        if node in self.emitted:
            return self.emitted[node]
        if node in self.owners:
            part = self.owners[node]
            self._close(part)
            position = part.output(node.name, part.values[node], node.meta["val"])
            self.emitted[node] = self.outer.call_function(operator.getitem, (part.call, position))
        elif node.target in _SIZE_QUERIES and self._is_known(formula := sympy.sympify(expression(node.meta["val"]))):
            symbols = sorted(formula.free_symbols, key=str)
            evaluate = _as_function(evaluator(symbols, formula))
            self.emitted[node] = self.outer.call_function(evaluate, tuple(map(self._symbol, symbols)))
        else:
            self._emit(node)
        return self.emitted[node]

    def _emit(self, node: Node) -> None:
        """Has PyTorch run `node`."""
        self._note(node, self.outer.node_copy(node, self._in_pytorch))

    def _note(self, node: Node, emitted: Node) -> None:
        """Notes that `emitted` has the value of `node`, and the symbols that it tells."""
        self.emitted[node] = emitted
        fake = node.meta.get("val")
        told = [(fake, emitted)]
        if isinstance(fake, torch.Tensor) and fake.layout == torch.strided and not fake.is_nested:
            for method, values in (("size", fake.shape), ("stride", fake.stride())):
                told += [(value, (emitted, method, axis)) for axis, value in enumerate(values)]
        for value, source in told:
            if isinstance(value, torch.SymInt) and expression(value).is_Symbol:
                self.symbols.setdefault(expression(value), source)

    def _is_known(self, formula: sympy.Expr) -> bool:
        return all(symbol in self.symbols for symbol in formula.free_symbols)

    def _symbol(self, symbol: sympy.Symbol) -> Node:
        if isinstance(self.symbols[symbol], tuple):
            tensor, method, axis = self.symbols[symbol]
            self.symbols[symbol] = self.outer.call_method(method, (tensor, axis))
        return self.symbols[symbol]

    def _close(self, part: Part) -> None:
        if part.call is None:
            arguments = (*map(self._symbol, part.sizes.symbols), *(source.argument for source in part.sources.values()))
            # FX drops a variable after its last use, so a list that is made first can be all that holds a tensor.
            part.call = self.outer.call_function(_uncompiled, (self.outer.call_function(list, (arguments,)),))
            self.parts.append(self.open.pop(part.device))

    def _close_all(self) -> None:
        for part in list(self.open.values()):
            self._close(part)


def _is_transfer(node: Node) -> bool:
    """Whether it copies between devices anything but a number from the host."""
    if node.target not in _TRANSFERS:
        return False
    source, result = node.all_input_nodes[-1].meta["val"], node.meta["val"]
    return source.device != result.device and (source.dim() > 0 or source.device.type != "cpu")


def _source_line(node: Node) -> tuple[str, int]:
    frame = _LAST_FRAME.search(node.stack_trace or "")
    return (frame[1], int(frame[2])) if frame else (node.name, 0)


def _dtype_of_number(number: Any) -> torch.dtype:
    return torch.bool if isinstance(number, (bool, torch.SymBool)) else torch.float64


def _moved(value: Any, device: torch.device) -> torch.Tensor:
    """A number or a tensor of the host's on `device`, without waiting for that."""
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, dtype=_dtype_of_number(value), device=device)
    if value.dim() == 0:
        return torch.full((), value.item(), dtype=value.dtype, device=device)
    return value.contiguous().to(device, non_blocking=value.device.type == "cpu" and not value.is_pinned())


def _resolved(x: torch.Tensor) -> torch.Tensor:
    """`x` with its very values in memory."""
    return x.resolve_conj().resolve_neg()


def _uncompiled(*arguments: Any) -> None:
    raise AssertionError("the part has not been compiled")


def _as_function(callee: Any) -> Any:
    """FX can only name a function in the code that it generates."""

    def symfuse_call(*arguments: Any) -> Any:
        return callee(*arguments)

    return symfuse_call
