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


@dataclass(frozen=True)
class _Plan:
    launcher: _native.Launcher
    arena_bytes: int
    source_strides: Sequence[tuple[int, ...]]
    outputs: list[tuple[Sequence[int], Sequence[int], torch.dtype]]
    """As the program writes them."""
    gapped_strides: dict[int, Sequence[int]]


class Launch:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.program = program
        self.signature = signature
        self.plan = functools.lru_cache(_KEPT_PLANS)(functools.partial(_plan, program, signature))
        self.folded = _Folded(program, signature)
        # The one tensor of a program that is not PyTorch's is the state of its random numbers.
        others = [at for at, name in enumerate(program.native.tensors) if name not in signature.source_names]
        self.random_state = others[0] if others else None

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        signature = self.signature
        plan = self.plan(*arguments[: signature.symbol_count])
        sources = arguments[signature.symbol_count :]
        addresses = [source.data_ptr() for source in sources]
        if functools.reduce(operator.or_, addresses, 0) % _ALIGNMENT:
            return self._run_on_copies(plan, sources)
        for position in signature.checked:
            if sources[position].stride() != plan.source_strides[position]:
                return self._run_on_copies(plan, sources)
        return self._run(plan, sources, sources, addresses)

    def _run_on_copies(self, plan: _Plan, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sources = [restrided(source, strides) for source, strides in zip(given, plan.source_strides, strict=True)]
        outputs = self._run(plan, given, sources, [source.data_ptr() for source in sources])
        for position in self.signature.updated:
            if sources[position] is not given[position]:
                given[position].detach().copy_(sources[position])
        return outputs

    def _run(
        self, plan: _Plan, given: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], addresses: list[int]
    ) -> list[torch.Tensor]:
        device = self.signature.device
        owners: list[Any] = [sources]
        if self.random_state is not None:
            # Drawn by PyTorch's generator, it follows `manual_seed` and differs in each replay of a CUDA graph.
            owners.append(torch.empty((), dtype=torch.int64, device=device).random_())
            addresses.insert(self.random_state, owners[-1].data_ptr())
        if self.folded.launcher is not None:
            owners.append(self.folded.tensors(given, addresses))
            addresses = addresses + [tensor.data_ptr() for tensor in owners[-1]]
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in plan.outputs
        ]
        _launch(plan.launcher, plan.arena_bytes, device, addresses, outputs, owners)
        for position, strides in plan.gapped_strides.items():
            outputs[position] = restrided(outputs[position], strides)
        return outputs


def _plan(program: Program, signature: Signature, *symbols: int) -> _Plan:
    sizes, source_strides, layouts = signature.evaluate(*symbols)
    launcher = program.native.launcher(dict(zip(signature.size_names, sizes, strict=True)))
    outputs = [(*layout, dtype) for layout, dtype in zip(layouts, signature.output_dtypes, strict=True)]
    for position in signature.gapped:
        shape, _, dtype = outputs[position]
        outputs[position] = shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], dtype
    gapped_strides = {position: layouts[position][1] for position in signature.gapped}
    return _Plan(launcher, launcher.arena_bytes, source_strides, outputs, gapped_strides)


def _launch(
    launcher: _native.Launcher,
    arena_bytes: int,
    device: torch.device,
    sources: list[int],
    outputs: list[torch.Tensor],
    owners: object,
) -> None:
    # The allocator hands the arena out again only to later work on the same stream.
    arena = torch.empty(arena_bytes, dtype=torch.uint8, device=device) if arena_bytes else None
    stream = 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)
    addresses = [output.data_ptr() for output in outputs]
    launcher.launch(stream, 0 if arena is None else arena.data_ptr(), sources, addresses, (owners, outputs, arena))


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
        self.launcher = program.native.folding_launcher()
        self.folds = WeakIdKeyDictionary()
        """By the first frozen source, since modules of one class share their compiled code."""

    def tensors(self, sources: Sequence[torch.Tensor], addresses: list[int]) -> list[torch.Tensor]:
        assert self.launcher is not None
        device = self.signature.device
        frozen = [sources[position] for position in self.signature.frozen]
        owner = frozen[0] if frozen else self.signature
        try:
            stamp = [(source.data_ptr(), source._version) for source in frozen]
        except RuntimeError:  # tensors that were made in inference mode have no version
            stamp = None
        fold = self.folds.get(owner)
        if fold is not None and stamp is not None and fold.stamp == stamp:
            return fold.tensors

        if fold is None:
            dtypes = [getattr(torch, DType.of(dtype).value) for dtype, _ in self.launcher.outputs]
            shapes = [shape for _, shape in self.launcher.outputs]
            tensors = [torch.empty(shape, dtype=it, device=device) for it, shape in zip(dtypes, shapes, strict=True)]
            fold = self.folds[owner] = _Fold(None, [], tensors)
        _launch(self.launcher, self.launcher.arena_bytes, device, addresses, fold.tensors, sources)
        # What is captured has not run yet. What has is waited for, so that any stream may read it.
        if device.type == "cuda" and stamp is not None:
            if torch.cuda.is_current_stream_capturing():
                return fold.tensors
            torch.cuda.current_stream(device).synchronize()
        fold.stamp, fold.storages = stamp, [source.untyped_storage() for source in frozen]
        return fold.tensors
