"""Runs a part on PyTorch's tensors: in memory from its allocator, and on its current stream."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import DType, Program, _native
from .layout import restrided

_KEPT_PLANS = 256
_ALIGNMENT = 16

_Layout = tuple[Sequence[int], Sequence[int], torch.dtype]


@dataclass(frozen=True)
class Signature:
    """What a part takes and gives. It is called with the values of PyTorch's symbols, and then its sources."""

    device: torch.device
    symbol_count: int
    size_names: list[str]
    evaluate: Callable[..., Any]
    """From the symbols: the named sizes, the strides of each source, and the shape and strides of each output."""
    source_names: list[str]
    output_dtypes: list[torch.dtype]
    gapped: list[int]
    """The outputs whose strides leave gaps. The program writes them row-major."""
    checked: list[int]
    """The sources whose strides nothing has guarded."""
    frozen: list[int]
    updated: list[int]
    transient: set[str]
    """The sources that nothing needs after this part."""


@dataclass(frozen=True)
class _Plan:
    run: "_Run"
    source_strides: Sequence[tuple[int, ...]]
    gapped_strides: dict[int, Sequence[int]]


class Launch:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.signature = signature
        self.plan = functools.lru_cache(_KEPT_PLANS)(functools.partial(_plan, program, signature))
        self.folded = _Folded(program, signature)
        # The one tensor of a program that is not PyTorch's is the state of its random numbers.
        others = [at for at, name in enumerate(program.native.tensors) if name not in signature.source_names]
        self.random_state = others[0] if others else None

    def __call__(self, arguments: list[Any]) -> list[torch.Tensor]:
        """Empties `arguments`, so that a tensor which nothing else holds is freed once it has been read."""
        signature = self.signature
        plan = self.plan(*arguments[: signature.symbol_count])
        sources = arguments[signature.symbol_count :]
        arguments.clear()
        frozen = None if self.folded.run is None else [sources[position] for position in signature.frozen]
        addresses = [source.data_ptr() for source in sources]
        written_back = []
        if functools.reduce(operator.or_, addresses, 0) % _ALIGNMENT or self._has_other_strides(plan, sources):
            originals = {at: sources[at] for at in signature.updated}
            sources = [restrided(source, strides) for source, strides in zip(sources, plan.source_strides, strict=True)]
            addresses = [source.data_ptr() for source in sources]
            written_back = [(it, sources[at]) for at, it in originals.items() if it is not sources[at]]
        if self.random_state is not None:
            # Drawn by PyTorch's generator, it follows `manual_seed` and differs in each replay of a CUDA graph.
            sources.insert(self.random_state, torch.empty((), dtype=torch.int64, device=signature.device).random_())
            addresses.insert(self.random_state, sources[self.random_state].data_ptr())
        if frozen is not None:
            tensors = self.folded.tensors(frozen, sources, addresses)
            sources, addresses = sources + tensors, addresses + [tensor.data_ptr() for tensor in tensors]

        outputs = plan.run(sources, addresses)
        for original, updated in written_back:
            original.detach().copy_(updated)
        for position, strides in plan.gapped_strides.items():
            outputs[position] = restrided(outputs[position], strides)
        return outputs

    def _has_other_strides(self, plan: _Plan, sources: Sequence[torch.Tensor]) -> bool:
        for position in self.signature.checked:
            if sources[position].stride() != plan.source_strides[position]:
                return True
        return False


def _plan(program: Program, signature: Signature, *symbols: int) -> _Plan:
    sizes, source_strides, layouts = signature.evaluate(*symbols)
    transient = [at for at, name in enumerate(program.native.tensors) if name in signature.transient]
    launcher = program.native.launcher(dict(zip(signature.size_names, sizes, strict=True)), transient)
    outputs = [(*layout, dtype) for layout, dtype in zip(layouts, signature.output_dtypes, strict=True)]
    for position in signature.gapped:
        shape, _, dtype = outputs[position]
        outputs[position] = shape, _row_major(shape), dtype
    gapped_strides = {position: layouts[position][1] for position in signature.gapped}
    return _Plan(_Run(launcher, outputs, signature.device), source_strides, gapped_strides)


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _Run:
    """Launches the phases of a plan, and holds each tensor only from the first that touches it to the last."""

    def __init__(self, launcher: _native.Launcher, outputs: list[_Layout], device: torch.device) -> None:
        self.launcher = launcher
        self.device = device
        self.phases = launcher.phases
        self.output_count = len(outputs)
        self.layouts = outputs + [([size], [1], torch.uint8) for size in launcher.scratch_bytes]

    def __call__(self, sources: list[Any], addresses: list[int], into: Sequence[torch.Tensor] = ()) -> list[Any]:
        """The outputs, which are new unless they are to be written `into` those of an earlier run."""
        device = self.device
        stream = 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)
        buffers: list[Any] = [None] * len(self.layouts)
        buffer_addresses = [0] * len(buffers)
        for phase, (allocated, released, released_sources) in enumerate(self.phases):
            for at in allocated:
                shape, strides, dtype = self.layouts[at]
                is_new = at >= len(into)
                buffers[at] = torch.empty_strided(shape, strides, dtype=dtype, device=device) if is_new else into[at]
                buffer_addresses[at] = buffers[at].data_ptr()
            self.launcher.launch(phase, stream, addresses, buffer_addresses, (sources, buffers))
            # The allocator hands these out again only to later work on the same stream.
            for at in released:
                buffers[at] = None
            for at in released_sources:
                sources[at] = None
        return buffers[: self.output_count]


@dataclass
class _Fold:
    stamp: list[tuple[int, int]] | None
    """The address and the version of each frozen source that `tensors` were computed from."""
    storages: list[Any]
    """Those of the same sources. While they live, no other tensor can come to have such an address."""
    tensors: list[torch.Tensor]


class _Folded:
    """What a program computes from its frozen sources alone. It is computed again whenever one of them has changed."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.signature = signature
        self.run = None
        if (launcher := program.native.folding_launcher()) is not None:
            dtypes = [getattr(torch, DType.of(dtype).value) for dtype, _ in launcher.outputs]
            shapes = [shape for _, shape in launcher.outputs]
            outputs: list[_Layout] = [(it, _row_major(it), dtype) for it, dtype in zip(shapes, dtypes, strict=True)]
            self.run = _Run(launcher, outputs, signature.device)
        self.folds = WeakIdKeyDictionary()
        """By the first frozen source, since modules of one class share their compiled code."""

    def tensors(self, frozen: list[torch.Tensor], sources: list[Any], addresses: list[int]) -> list[torch.Tensor]:
        """`frozen` are as the user holds them, and `sources` as the program reads them."""
        assert self.run is not None
        device = self.signature.device
        owner = frozen[0] if frozen else self.signature
        try:
            stamp = [(source.data_ptr(), source._version) for source in frozen]
        except RuntimeError:  # tensors that were made in inference mode have no version
            stamp = None
        fold = self.folds.get(owner)
        if fold is not None and stamp is not None and fold.stamp == stamp:
            return fold.tensors

        fold = fold or self.folds.setdefault(owner, _Fold(None, [], []))
        fold.tensors = self.run(sources, addresses, fold.tensors)
        # What is captured has not run yet. What has is waited for, so that any stream may read it.
        if device.type == "cuda" and stamp is not None:
            if torch.cuda.is_current_stream_capturing():
                return fold.tensors
            torch.cuda.current_stream(device).synchronize()
        fold.stamp, fold.storages = stamp, [source.untyped_storage() for source in frozen]
        return fold.tensors
