"""The host's time for one call of a small compiled function, beside Inductor's, printing one JSON line for each function.

    python3 host_cost.py

A time is the median of 21 batches of 200 calls, none of which waits for the GPU. With `fresh`, each call of a batch has
tensors at addresses of its own.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

CALLS, BATCHES = 200, 21
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "map": lambda x, y: (x * y).sin() + 1,
    "norm": lambda x, y: torch.nn.functional.layer_norm(x + y, [64]).softmax(-1),
    "layers": lambda x, y: ((x @ y).relu() @ y).tanh(),
}


def microseconds(call: Callable[..., Any], arguments: list[list[torch.Tensor]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for given in arguments:
        call(*given)
    return (time.perf_counter() - start) / len(arguments) * 1e6


def main() -> None:
    fresh = [[torch.randn(64, 64, device="cuda", dtype=torch.float16) for _ in range(2)] for _ in range(CALLS)]
    for name, function in FUNCTIONS.items():
        row: dict[str, Any] = {"function": name}
        for backend in ("inductor", "symfuse"):
            torch.compiler.reset()
            call = torch.compile(function, backend=backend)
            for kind, arguments in (("same", fresh[:1] * CALLS), ("fresh", fresh)):
                times = [microseconds(call, arguments) for _ in range(BATCHES)]
                row[f"{backend}_{kind}_us"] = round(statistics.median(times), 1)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
