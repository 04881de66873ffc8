"""Compiled graphs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from . import _native, arrays
from ._native import Array, Error, Report


class Program:
    """A graph compiled for a device, with the values of its variables and weights."""

    def __init__(self, native: _native.Program) -> None:
        self.native = native

    @staticmethod
    def from_file(path: str | os.PathLike[str], device: str = "cuda", *, allow_kernels: bool = False) -> Program:
        """The program that `Graph.build` wrote, with its weights. The file is code, so it needs `allow_kernels`."""
        if not allow_kernels:
            raise Error("a built program is code that can do anything\n  help: if you trust it, pass allow_kernels=True")
        return Program(_native.Program.from_file(path, device))

    @property
    def device(self) -> str:
        return self.native.device

    def run(self, inputs: Mapping[str, Any] | None = None, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
        """Runs once and waits. The outputs stay on the device. `sizes` gives those that no input's shape tells."""
        return dict(self.native.run(_compact(inputs), dict(sizes or {})))

    def explain(self, inputs: Mapping[str, Any] | None = None, sizes: Mapping[str, int] | None = None) -> Report:
        """The plan that such a run follows, and why it is so."""
        return self.native.explain(_compact(inputs), dict(sizes or {}))

    def profile(self, inputs: Mapping[str, Any] | None = None, sizes: Mapping[str, int] | None = None) -> Report:
        """The time of each step of such a run. The variables are left as they were."""
        return self.native.profile(_compact(inputs), dict(sizes or {}))

    def set(self, name: str, value: Any) -> None:
        """Gives a variable or a weight a copy of `value`. A weight is frozen by the first run."""
        self.native.set(name, arrays.compact(value))

    def get(self, name: str) -> Array:
        """The value of a variable or a weight, on the host."""
        return self.native.get(name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every variable to a safetensors checkpoint, whole or not at all. Every rank must call it."""
        self.native.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Sets every variable from a checkpoint."""
        self.native.load(path)


def _compact(inputs: Mapping[str, Any] | None) -> dict[str, Array]:
    return {name: arrays.compact(value) for name, value in (inputs or {}).items()}
