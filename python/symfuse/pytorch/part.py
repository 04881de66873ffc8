"""The graph of one part: a run of operators on one device, which becomes one program."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

import symfuse as sf

from ..indexing import strided
from ..tensor import SizeLike
from .launch import Launch, Signature
from .layout import dense_order, inverse
from .lowering import Lowerer, require_plain
from .registry import Unsupported
from .settings import Settings
from .symbols import Sizes, evaluator, expression


@dataclass
class Source:
    """A tensor that PyTorch hands to a part."""

    argument: Node
    """In the graph that PyTorch runs."""
    fake: torch.Tensor
    declared: sf.Tensor
    is_checked: bool
    """Whether its strides may turn out other than those of `fake`."""
    is_frozen: bool


@dataclass
class Layout:
    shape: list[SizeLike]
    strides: list[SizeLike]
    order: list[int] | None
    """That of the axes in memory, unless there are gaps or overlaps."""
    formulas: list[list[Any]]
    """The shape and the strides in PyTorch's symbols."""


class Part:
    def __init__(self, device: torch.device, symbols: Container[sympy.Symbol], fake_mode: Any) -> None:
        self.device = device
        self.graph = sf.Graph()
        self.sizes = Sizes(self.graph, symbols)
        self.lowerer = Lowerer(self.sizes, fake_mode)
        self.values: dict[Node, Any] = {}
        """For the nodes of AOTAutograd's graph that it computes or has been given."""
        self.sources: dict[Node, Source] = {}
        self.outputs: list[torch.Tensor] = []
        self.updated: list[Node] = []
        self.call: Node | None = None
        """Where PyTorch calls it, once it takes no more operators."""
        self._layouts = WeakIdKeyDictionary()

    def layout(self, fake: torch.Tensor) -> Layout:
        """As it was when first asked for. PyTorch may later spell it in symbols that the part is not given."""
        if fake not in self._layouts:
            shape, strides = ([self.sizes.of(size) for size in sizes] for sizes in (fake.shape, fake.stride()))
            formulas = [[expression(size) for size in sizes] for sizes in (fake.shape, fake.stride())]
            self._layouts[fake] = Layout(shape, strides, dense_order(shape, strides), formulas)
        return self._layouts[fake]

    def declare(self, node: Node, argument: Node, fake: torch.Tensor, role: Any, is_checked: bool) -> sf.Tensor:
        """Makes `node` a source in the `role` of `sf.input`, `sf.variable` or `sf.weight`, and returns its value."""
        require_plain(fake)
        shape, strides = self.layout(fake).shape, self.layout(fake).strides
        stored = [
            1 if stride == 0 and 0 not in shape else extent for extent, stride in zip(shape, strides, strict=True)
        ]
        order = dense_order(stored, strides)
        if order is None:
            span = 1 + sum((extent - 1) * stride for extent, stride in zip(stored, strides, strict=True))
            declared = role(node.name, fake.dtype, [sf.Size.max(span, 0)])
        else:
            declared = role(node.name, fake.dtype, [stored[axis] for axis in order])
        self.sources[node] = Source(argument, fake, declared, is_checked, role is sf.weight)
        value = strided(declared, stored, strides) if order is None else _permuted(declared, inverse(order))
        return value if stored == shape else value.broadcast_to(shape)

    def update(self, node: Node, value: sf.Tensor) -> None:
        """Overwrites the variable `node` at the end of each run."""
        source = self.sources[node]
        layout = self.layout(source.fake)
        if layout.order is None or node in self.updated:
            raise Unsupported("it writes to a tensor with gaps")
        whole = value.cast(source.declared.dtype).broadcast_to(layout.shape)
        source.declared.update(_permuted(whole, layout.order))
        self.updated.append(node)

    def output(self, name: str, value: sf.Tensor, fake: torch.Tensor) -> int:
        """Stores `value` as `fake` is laid out, unless that leaves gaps. Returns its position among the results."""
        self.graph.output(name, _permuted(value, self.layout(fake).order or []))
        self.outputs.append(fake)
        return len(self.outputs) - 1

    def compile(self, settings: Settings, transient: Container[Node]) -> Launch:
        """What PyTorch calls, with a list of the values of `self.sizes.symbols` and then the tensors of `self.sources`."""
        device = settings.host if self.device.type == "cpu" else str(self.device)
        program = self.graph.compile(device, **settings.compiler_options(self.lowerer.has_convolutions))
        sources = list(self.sources.values())
        layouts = [self.layout(fake).formulas for fake in self.outputs]
        strides = [self.layout(source.fake).formulas[1] for source in sources]
        signature = Signature(
            device=self.device,
            symbol_count=len(self.sizes.symbols),
            size_names=[str(size) for size in self.sizes.formulas.values()],
            evaluate=evaluator([*self.sizes.symbols], [[*self.sizes.formulas], strides, layouts]),
            source_names=[node.name for node in self.sources],
            output_dtypes=[fake.dtype for fake in self.outputs],
            gapped=[position for position, fake in enumerate(self.outputs) if self.layout(fake).order is None],
            checked=[position for position, source in enumerate(sources) if source.is_checked],
            frozen=[position for position, source in enumerate(sources) if source.is_frozen],
            updated=[position for position, node in enumerate(self.sources) if node in self.updated],
            transient={node.name for node, source in self.sources.items() if source.argument in transient},
        )
        return Launch(program, signature)


def _permuted(x: sf.Tensor, order: list[int]) -> sf.Tensor:
    return x if order == sorted(order) else x.permute(order)
