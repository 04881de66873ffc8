"""Times quantised matmuls, FP8, experts, paged attention and a token of Llama, with PyTorch's own kernels beside them.

    python3 language.py PATH_OF_BENCH_LANGUAGE [PROBLEM ...]

Each line has a problem, our microseconds, what they are compared with, its microseconds and the ratio.
"""

import json
import subprocess
import sys
from collections.abc import Callable

import torch
from sweep import microseconds

OUTPUTS, INPUTS, GROUP = 14336, 4096, 128
LINEAR = [f"{kind}:{rows}" for rows in (1, 4, 16, 4096) for kind in ("bf16", "int8", "int4")]
PROBLEMS = [*LINEAR, "fp8:8192", "experts:4096", "cache:0", "cache:16", "llama:32"]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def captured(call: Callable[[], object]) -> float:
    """The time of `call` in a CUDA graph."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return microseconds(graph.replay)


def int4(rows: int) -> float:
    """Several layers, so that the weights do not fit the L2 cache."""
    codes = torch.randint(0, 256, (OUTPUTS, INPUTS // 2), device="cuda", dtype=torch.uint8)
    layers = [(torch._convert_weight_to_int4pack(codes, 8), normal(INPUTS // GROUP, OUTPUTS, 2)) for _ in range(8)]
    x = normal(rows, INPUTS)
    return captured(lambda: [torch._weight_int4pack_mm(x, packed, GROUP, scales) for packed, scales in layers]) / 8


def fp8(side: int) -> float:
    a, b = (normal(side, side).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.ones((), device="cuda")
    return captured(lambda: torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16))


def experts(tokens: int) -> float:
    """The quicker of eager and compiled."""
    router, up, down = normal(64, 2048), normal(64, 768, 2048), normal(64, 2048, 768)
    every = torch.arange(64, device="cuda")

    def block(x: torch.Tensor) -> torch.Tensor:
        scores, choices = (x @ router.T).float().topk(4)
        chosen, order = choices.flatten().sort()
        ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
        hidden = torch.nn.functional.silu(torch._grouped_mm(x[order // 4], up.mT, ends))
        slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
        outputs = torch._grouped_mm(hidden, down.mT, ends)[slots].view(tokens, 4, -1)
        return (outputs * scores.softmax(-1).to(x.dtype)[..., None]).sum(1)

    x, compiled = normal(tokens, 2048), torch.compile(block)
    return min(captured(lambda: block(x)), captured(lambda: compiled(x)))


def main() -> None:
    lines = subprocess.run([sys.argv[1], *(sys.argv[2:] or PROBLEMS)], stdout=subprocess.PIPE, check=True).stdout
    ours = {row["problem"]: row for row in map(json.loads, lines.splitlines())}
    for problem, row in ours.items():
        kind, size = problem.split(":")
        own_peer = {"int8": f"bf16:{size}", "int4": f"bf16:{size}", "cache": "cache:0"}.get(kind)
        peers = {own_peer: ours[own_peer]["us"]} if own_peer in ours and own_peer != problem else {}
        if kind in ("fp8", "experts") or (kind == "int4" and int(size) <= 32):
            peers["PyTorch"] = {"int4": int4, "fp8": fp8, "experts": experts}[kind](int(size))
        compared = "".join(f"  {name} {us:.1f} ({us / row['us']:.2f})" for name, us in peers.items())
        arena = f"  {row['arena_mib']} MiB" if row.get("arena_mib") else ""
        print(f"{problem:14} {row['us']:8.1f}{compared}{arena}", flush=True)


if __name__ == "__main__":
    main()
