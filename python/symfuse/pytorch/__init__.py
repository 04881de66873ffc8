"""The back end of `torch.compile(model, backend="symfuse")`. `docs/pytorch.md` is its manual.

AOTAutograd gives it graphs of ATen operators. `partition` cuts each into parts that `lowering` can spell in symfuse's
operations, with PyTorch running what lies between. `part` builds each one's graph, and `launch` runs it.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from .. import Error
from .attention import keep_attention_whole
from .partition import Partitioner
from .resize import keep_resizes_whole
from .saved import split
from .settings import Settings

__all__ = ["FallbackWarning", "backend"]


class FallbackWarning(UserWarning):
    """Some operators are left to PyTorch."""


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What `torch.compile` calls with each graph that Dynamo has captured."""
    if mode not in (None, "default"):
        raise Error(
            f"the mode {mode!r} is Inductor's\n  help: leave it out; a call can be captured by `torch.cuda.graph`"
        )
    settings = Settings.of(options or {})
    keep_attention_whole(module)
    keep_resizes_whole(module)
    compile_for = functools.partial(_compile, settings, set())
    return aot_autograd(
        inference_compiler=functools.partial(compile_for, "inference"),
        fw_compiler=functools.partial(compile_for, "forward"),
        bw_compiler=functools.partial(compile_for, "backward"),
        partition_fn=split,
        keep_inference_input_mutations=True,
    )(module, inputs)


def _compile(settings: Settings, reported: set[str], stage: str, module: GraphModule, _: Sequence[Any]) -> Any:
    is_frozen = settings.freeze and stage == "inference"
    frozen = torch._guards.TracingContext.get().fw_metadata.static_input_indices if is_frozen else ()
    partitioner = Partitioner(module, settings, frozen, strides_are_guarded=stage != "backward")
    new = {name: reason for name, reason in partitioner.fallbacks.items() if name not in reported}
    if new:
        listed = "".join(f"\n  {name}: {reason}" for name, reason in new.items())
        if not settings.fallback:
            raise Error(f'symfuse cannot run these operators, and "fallback" is off:{listed}')
        warnings.warn(f"symfuse leaves these operators to PyTorch:{listed}", FallbackWarning, stacklevel=1)
        reported.update(new)
    run: Any = functools.partial(partitioner.finish().forward)
    run._boxed_call = True  # AOTAutograd then gives it a list that it may empty
    return run
