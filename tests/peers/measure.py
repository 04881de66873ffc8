"""Times the suite on PyTorch and JAX, printing one JSON line for each workload and peer.

    python3 measure.py [WORKLOAD ...] [--peers eager,compile,autotune,jax | --peers best] [--jobs 8]

Peers compile side by side, `--jobs` at a time, each from empty caches, and are then timed one by one.
A time is the median of five batches of back-to-back calls on tensors already on the GPU.
PyTorch is timed with and without a CUDA graph, and the faster counts.
`--peers best` runs only the peer that h100.jsonl records as each workload's fastest.
"""

import argparse
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from suite import TENSORS, WORKLOADS, Fill, Sizes

PEERS = ("eager", "compile", "autotune", "jax")
Report = Callable[..., None]


def microseconds(call: Callable[[], object], wait: Callable[[], object]) -> float:
    def batch(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    calls = min(2000, max(3, int(0.05 / batch(3))))
    return round(1e6 * statistics.median(batch(calls) for _ in range(5)), 1)


def run_torch(peer: str, function: str, n: Sizes, report: Report) -> None:
    import torch
    import with_torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.backends.cudnn.benchmark = True
    x, s = ({name: with_torch.make(fill, "cuda") for name, fill in part.items()} for part in TENSORS[function](n))
    with_torch.prepare(function, n, x)
    body = getattr(with_torch, function)
    if peer != "eager":
        body = torch.compile(body, dynamic=False, mode="max-autotune-no-cudagraphs" if peer == "autotune" else None)
    call = partial(body, n, x, s)
    kernels = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
    with sdpa_kernel([getattr(SDPBackend, k) for k in kernels], set_priority=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        first_call = time.perf_counter() - start
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        call()
        extra = torch.cuda.max_memory_allocated() - held
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        report(first_call_s=round(first_call, 2), extra_mib=round(extra / 2**20))
        input()
        plain = microseconds(call, torch.cuda.synchronize)
        report(us=plain)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            call()
        report(us=min(plain, microseconds(graph.replay, torch.cuda.synchronize)))


def run_jax(peer: str, function: str, n: Sizes, report: Report) -> None:
    import jax
    import numpy as np
    import with_jax

    random = np.random.default_rng(0)

    def make(fill: Fill) -> jax.Array:
        if fill.law == "integers":
            return jax.device_put(random.integers(fill.a, fill.b, fill.shape, np.int32))
        if fill.law == "normal":
            values = fill.a + fill.b * random.standard_normal(fill.shape, np.float32)
        else:
            values = fill.a + (fill.b - fill.a) * random.random(fill.shape, np.float32)
        return jax.device_put(np.asarray(values).astype(jax.numpy.dtype(fill.dtype)))

    x, s = ({name: make(fill) for name, fill in part.items()} for part in TENSORS[function](n))
    with_jax.prepare(function, n, x)
    start = time.perf_counter()
    program = jax.jit(partial(getattr(with_jax, function), n), donate_argnums=1).lower(x, s).compile()
    last = list(jax.block_until_ready(program(x, s)))
    first_call = time.perf_counter() - start
    memory = program.memory_analysis()
    extra = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    report(first_call_s=round(first_call, 2), extra_mib=round(extra / 2**20))
    input()

    def call() -> None:
        last[:] = program(x, last[1])

    report(us=microseconds(call, lambda: jax.block_until_ready(last)))


def start_worker(peer: str, workload: tuple[str, dict], cache: str) -> subprocess.Popen:
    env = dict(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    command = [sys.executable, __file__, "--worker", json.dumps([peer, *workload])]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env)


def run_wave(jobs: list[tuple[str, str]], workloads: dict, compile_limit: float) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        workers = [start_worker(peer, workloads[name], f"{caches}/{name}-{peer}") for name, peer in jobs]
        deadline, compiled = time.monotonic() + compile_limit, []
        for worker in workers:
            assert worker.stdout
            if not select.select([worker.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                worker.kill()
                compiled.append(json.dumps({"error": f"not compiled in {compile_limit:g} s"}))
            else:
                compiled.append(worker.stdout.readline())
        for (name, peer), worker, first in zip(jobs, workers, compiled):
            row = {"workload": name, "peer": peer} | json.loads(first or '{"error": "failed to compile"}')
            if "error" not in row:
                assert worker.stdin and worker.stdout
                worker.stdin.write("\n")
                worker.stdin.flush()
                for _ in range(1 if peer == "jax" else 2):
                    row |= json.loads(worker.stdout.readline() or "{}")
            worker.kill()
            print(json.dumps(row), flush=True)


def peers_for(workload: str, choice: str) -> list[str]:
    if choice != "best":
        return choice.split(",")
    workload = workload.removesuffix("_odd").removesuffix("_other")
    rows = map(json.loads, Path(__file__).with_name("h100.jsonl").read_text().splitlines())
    return [min((row for row in rows if row["workload"] == workload), key=lambda row: row["us"])["peer"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--compile-limit", type=float, default=420, help="seconds")
    parser.add_argument("--sizes", type=Path, help="JSON of {workload: [function, sizes]} to use instead of the suite")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        peer, function, sizes = json.loads(args.worker)
        # Libraries print to standard output too, so reports keep a private copy of it.
        reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        run = run_jax if peer == "jax" else run_torch
        return run(peer, function, Sizes(**sizes), lambda **row: print(json.dumps(row), file=reports, flush=True))
    workloads = json.loads(args.sizes.read_text()) if args.sizes else WORKLOADS
    jobs = [(name, peer) for name in args.names or workloads for peer in peers_for(name, args.peers)]
    for at in range(0, len(jobs), args.jobs):
        run_wave(jobs[at : at + args.jobs], workloads, args.compile_limit)


if __name__ == "__main__":
    main()
