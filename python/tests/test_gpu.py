"""Streams, CUDA graphs, memory and other libraries' arrays, which only a GPU shows."""

import subprocess
import sys

import numpy as np
import pytest
import symfuse
import torch
from judging import compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

BUSY_CYCLES = 2_000_000_000


def branches(x, weights, at):
    return sum(((x @ w).tanh() @ w).tanh() @ w for w in weights)[at].softmax(-1)


def arguments():
    return torch.randn(64, 64).cuda(), [torch.randn(64, 64).cuda() / 8 for _ in range(4)], torch.arange(9).cuda()


def test_a_call_runs_on_the_current_stream_without_waiting():
    fast, (x, weights, at) = compiled(branches, "cuda"), arguments()
    want, late = branches(x, weights, at), torch.zeros_like(x)
    fast(x, weights, at)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        fast(late, weights, at)
        torch.cuda._sleep(BUSY_CYCLES)
        got = fast(late.copy_(x), weights, at)
        assert not stream.query()
        torch.testing.assert_close(got, want)


def test_a_call_is_captured_in_the_callers_graph():
    fast = compiled(lambda *given: (branches(*given), torch.rand(8, device="cuda")), "cuda")
    given, graph = arguments(), torch.cuda.CUDAGraph()
    fast(*given)
    with torch.cuda.graph(graph):
        got, drawn = fast(*given)
    draws = []
    for _ in range(2):
        given[0].normal_()
        graph.replay()
        torch.testing.assert_close(got, branches(*given))
        draws.append(drawn.clone())
    assert not torch.equal(*draws)


def test_scratch_memory_is_pytorchs():
    fast, x = compiled(lambda x: ((x @ x).relu() @ x).sum(), "cuda"), torch.randn(2048, 2048).cuda()
    fast(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fast(x)
    assert torch.cuda.max_memory_allocated() - before >= x.nbytes and torch.cuda.memory_allocated() == before


def test_numbers_and_indices_come_from_the_host():
    def function(x, scale, at):
        return (x[at] * scale + torch.tensor([1.0, 2.0]).cuda()).cpu() + scale

    given = torch.randn(5, 2).cuda(), torch.tensor(3.0), torch.tensor([4, 0])
    torch.testing.assert_close(compiled(function, "cuda")(*given), function(*given))


def test_an_index_out_of_range_stops_the_gpu():
    script = "import torch; print(torch.compile(lambda x: x[x + 9], backend='symfuse')(torch.arange(3).cuda()))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode and "is out of range for an axis of size 3" in done.stdout and "assert" in done.stderr


def test_a_traced_function_waits_for_the_lenders_stream():
    doubled, x = symfuse.jit(lambda x: x * 2), torch.zeros(1000).cuda()
    doubled(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES // 10)
        assert doubled(x.fill_(1)).sum() == 2000


@pytest.mark.parametrize("library", ["cupy", "jax.numpy", "numpy"])
def test_arrays_cross_and_come_back_as_their_own_kind(library):
    x = pytest.importorskip(library).arange(24, dtype="float32").reshape(4, 6)
    for view in (x, x[1:, 1::2].T):
        got = symfuse.jit(lambda x: x + 1)(view)
        assert (
            type(got) is type(view) and got.__dlpack_device__() == view.__dlpack_device__() and (got == view + 1).all()
        )


def test_a_result_is_lent_without_a_copy():
    with symfuse.Graph() as g:
        g.output("y", symfuse.input("x", "f32", [3, 2]) + 1)
    y = g.compile("cuda").run({"x": torch.ones(2, 3).cuda().t()})["y"]
    assert torch.from_dlpack(y).data_ptr() == torch.from_dlpack(y).data_ptr()
    assert np.asarray(y).tolist() == [[2, 2]] * 3
