"""The `options` of `torch.compile`, and those of PyTorch's own settings that bear on us."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config

from .. import Error


@dataclass(frozen=True)
class Settings:
    fallback: bool
    """Whether PyTorch may run what we cannot."""
    host: str
    """The device that computes with tensors on the CPU."""
    freeze: bool
    """Whether inference may keep what it computes from the parameters alone."""
    options: Mapping[str, Any]
    """Those of the compiler, as the user gave them."""
    tf32_matmuls: bool
    tf32_convolutions: bool
    deterministic: bool

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Settings":
        options = dict(given)
        fallback = options.pop("fallback", True)
        freeze = options.pop("freeze", torch._inductor.config.freezing)
        device = options.pop("device", "cpu")
        if device not in ("cpu", "emulated", "cuda"):
            raise Error(
                f'"device" is {device!r}\n  help: give "cpu" or "emulated"; tensors on a GPU are computed there'
            )
        if not isinstance(fallback, bool) or not isinstance(freeze, bool):
            raise Error('"fallback" and "freeze" must be True or False')
        return Settings(
            fallback=fallback,
            host="emulated" if device == "emulated" else "cpu",
            freeze=freeze,
            options=options,
            tf32_matmuls=torch.backends.cuda.matmul.fp32_precision == "tf32",
            tf32_convolutions=torch.backends.cudnn.conv.fp32_precision == "tf32",
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    def compiler_options(self, has_convolutions: bool) -> dict[str, Any]:
        """Our one switch for TF32 is on only if PyTorch's allow it for all that it would change."""
        tf32 = self.tf32_matmuls and (self.tf32_convolutions or not has_convolutions)
        return {"tf32": tf32, "deterministic": self.deterministic, **self.options}
