"""Times whole models that other people wrote, beside PyTorch and torch.compile, printing one JSON line for each.

    python3 zoo.py [MODEL ...] [--onnx PATH_TO_SYMFUSE] [--backend symfuse] [--train | --f32] [--dynamic] ...

`--onnx` exports each model with PyTorch's exporter and gives the file to the command. `--backend` hands the same module
to torch.compile with that back end. `--train` times the forward and backward passes, under bf16 autocast with f32 weights;
otherwise the model runs in f16, or with `--f32` in f32 without TF32, and Inductor may fold its weights. `--dynamic`
exports with named axes, while the peers stay specialised.

Models compile side by side from empty caches, and are then timed one by one. Every route is timed as `symfuse profile`
times: replays of a CUDA graph, the median of nine batches of about 2 ms. A route is right if its distance from the result
one precision higher is at most three times eager PyTorch's own, plus 1e-5.
"""

import argparse
import copy
import importlib
import json
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def models(file: str) -> dict[str, Callable]:
    """Imported as a module, since Dynamo looks a function's globals up by its module's name."""
    sys.path.append(str(Path(file).resolve().parent))
    return importlib.import_module(Path(file).stem).MODELS


def microseconds(call: Callable[[], object]) -> float:
    import torch

    def batch(run: Callable[[], object], calls: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / calls

    def median(run: Callable[[], object]) -> float:
        batch(run, 1)
        calls = max(1, min(200, int(2e3 / batch(run, 1))))
        return round(statistics.median(batch(run, calls) for _ in range(9)), 1)

    plain, graph = median(call), torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            call()
    except RuntimeError:  # some models read a value back, and cannot be captured
        return plain
    return min(plain, median(graph.replay))


def peak_mib(call: Callable[[], object]) -> int:
    """The most that one call holds at once from PyTorch's allocator, beyond what was held before it."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def unsettle(model: Any, inputs: tuple) -> None:
    """Makes fresh weights look trained: no constant vector that an exporter could drop, and true batch statistics."""
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(0.05 * torch.randn_like(parameter))
        model.eval()
        norms = [m for m in model.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.momentum = 1.0
            norm.train()
        model(*inputs)
        model.eval()


def stepper(model: Any, forward: Callable, inputs: tuple, train: bool, autocast: bool) -> Callable[[], list]:
    """A call that returns the output, or in training every gradient."""
    import torch

    def infer() -> list:
        with torch.no_grad():
            return [forward(*inputs)]

    def learn() -> list:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = forward(*inputs).float().sin().mean()
        gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
        return [gradient for gradient in gradients if gradient is not None]

    return learn if train else infer


def distance(got: list, truth: list) -> float:
    gap = sum((a.to(b.device).double() - b.double()).square().sum() for a, b in zip(got, truth, strict=True))
    return float((gap / sum(b.double().square().sum() for b in truth)) ** 0.5)


def through_onnx(args: argparse.Namespace, model: Any, inputs: tuple, truth: list, folder: Path) -> Row:
    import torch
    from safetensors.torch import load_file, save_file

    names = [f"x{at}" for at in range(len(inputs))]
    axes = [{at: torch.export.Dim.AUTO for at in range(1 if x.is_floating_point() else x.dim())} for x in inputs]
    dynamic = {"dynamic_shapes": (tuple(axes),)} if args.dynamic else {}
    torch.onnx.export(model, inputs, folder / "model.onnx", input_names=names, output_names=["y"], verbose=False, **dynamic)
    save_file({name: x.contiguous().cpu() for name, x in zip(names, inputs, strict=True)}, folder / "inputs.safetensors")
    done = command(args, folder, "run", "--out", str(folder / "y.safetensors"))
    amount, unit = re.findall(r"compiled in ([\d.]+)(\w+)", done)[0]
    error = distance([load_file(folder / "y.safetensors")["y"]], truth)
    return {"first_call_s": round(float(amount) / (1 if unit == "s" else 1e3), 2), "error": error}


def command(args: argparse.Namespace, folder: Path, verb: str, *flags: str) -> str:
    line = [args.onnx, verb, folder / "model.onnx", "--inputs", folder / "inputs.safetensors", "--device", "cuda", *flags]
    done = subprocess.run(line, capture_output=True, text=True, timeout=200, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def work(args: argparse.Namespace, name: str, folder: Path, report: Callable[[Row], None]) -> None:
    import torch

    class Positional(torch.nn.Module):
        def __init__(self, inner: torch.nn.Module) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.inner(*inputs)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_stream(torch.cuda.Stream())
    exact, given = models(args.models)[name]()
    exact, given = Positional(exact).cuda(), tuple(x.cuda() for x in given)
    unsettle(exact, given)
    if args.train:  # batch statistics, but no dropout, so that the routes can be compared
        for module in exact.modules():
            module.training = isinstance(module, (torch.nn.modules.batchnorm._BatchNorm, torch.nn.RNNBase))

    def held_in(dtype: torch.dtype) -> tuple:
        held = copy.deepcopy(exact).to(dtype)
        for path, buffer in exact.named_buffers():  # rotary frequencies stay in f32, as in a loaded checkpoint
            owner, _, leaf = path.rpartition(".")
            if leaf.endswith("inv_freq"):
                setattr(held.get_submodule(owner), leaf, buffer)
        return held, tuple(x.to(dtype) if x.is_floating_point() else x for x in given)

    model, inputs = held_in(torch.float64 if args.f32 else torch.float32)
    truth = stepper(model, model, inputs, args.train, autocast=False)()
    torch.backends.cudnn.benchmark = True
    model, inputs = held_in(torch.float32 if args.train or args.f32 else torch.float16)

    rows: dict[str, Row] = {}
    calls = {}
    for route in filter(None, ("eager", "" if args.no_inductor else "inductor", args.backend, args.onnx and "onnx")):
        try:
            if route == "onnx":
                rows[route] = through_onnx(args, model, inputs, truth, folder)
            else:
                forward = model if route == "eager" else torch.compile(model, backend=route, dynamic=False)
                call, start = stepper(model, forward, inputs, args.train, autocast=True), time.perf_counter()
                error = distance(call(), truth)
                rows[route], calls[route] = {"first_call_s": round(time.perf_counter() - start, 2), "error": error}, call
        except Exception as failure:  # noqa: BLE001  one route's failure is a result, and the others still count
            rows[route] = {"failed": str(failure)[:400]}
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    report({})
    input()

    if "error" in rows.get("onnx", {}):
        profile = command(args, folder, "profile", "--json", "--by-kernel")
        timings = json.loads(profile)
        rows["onnx"] |= {"us": round(timings["microseconds"], 1), "launches": sum(len(t["steps"]) for t in timings["timings"])}
        if args.profiles:
            (args.profiles / f"{name}.json").write_text(profile)
    for route, call in reversed(calls.items()):
        rows[route] |= {"peak_mib": peak_mib(call), "us": microseconds(call)}
    for row in rows.values():
        if "error" in row:
            row["right"] = row["error"] <= 3 * rows["eager"]["error"] + 1e-5
    report(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--models", default=str(Path(__file__).with_name("zoo_models.py")), help="a file that defines MODELS")
    parser.add_argument("--onnx", metavar="PROGRAM")
    parser.add_argument("--backend")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--f32", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--no-inductor", action="store_true", help="for tuning: most of the time goes to its compiling")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each exported model and its inputs here")
    parser.add_argument("--profiles", type=Path, metavar="DIR", help="keep the command's profiles here")
    parser.add_argument("--compile-limit", type=float, default=400, help="seconds")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        # Libraries print to standard output too, so reports keep a private copy of it.
        reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        return work(args, args.worker[0], Path(args.worker[1]), lambda row: print(json.dumps(row), file=reports, flush=True))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        workers = {}
        for name in args.names or models(args.models):
            folder = Path(args.keep or scratch, name)
            folder.mkdir(parents=True, exist_ok=True)
            caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "SYMFUSE_CACHE_DIR"), f"{scratch}/{name}.cache")
            env = os.environ | caches | {"TORCHINDUCTOR_FREEZING": str(int(not args.train)), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            line = [sys.executable, *sys.argv, "--worker", name, folder]
            workers[name] = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        deadline, ready = time.monotonic() + args.compile_limit, set()
        for name, worker in workers.items():
            assert worker.stdout
            if select.select([worker.stdout], [], [], max(0, deadline - time.monotonic()))[0] and worker.stdout.readline():
                ready.add(name)
            else:
                worker.kill()
        for name, worker in workers.items():
            routes = {"failed": "it stopped, or was not ready in time"}
            if name in ready:
                assert worker.stdout
                print(file=worker.stdin, flush=True)
                routes = json.loads(worker.stdout.readline() or '{"failed": "while it was timed"}')
            worker.kill()
            print(json.dumps({"model": name, "train": args.train, "f32": args.f32, "dynamic": args.dynamic} | routes), flush=True)


if __name__ == "__main__":
    main()
