"""The package without PyTorch: operations, subscripts, `jit`, files, mistakes and the command."""

import inspect
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import symfuse as sf

ROOT = Path(__file__).parents[2]
X = np.arange(120.0).reshape(2, 3, 4, 5)


def on_cpu(function, *arguments):
    return sf.jit(function, device="cpu")(*arguments)


def test_every_operation_of_the_manual_is_a_documented_function():
    names = re.findall(r"^\| `(\w+)\(", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    snake = [re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower() for name in names]
    functions = [getattr(sf, name + "_" * (name in ("and", "or", "not", "while"))) for name in snake]
    assert len(functions) > 200 and all(function.__doc__ for function in functions)
    assert str(inspect.signature(sf.Tensor.softmax)) == "(x: 'Tensor', axis: 'int' = -1) -> 'Tensor'"


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: (x + 1) * y - 2 / (y + 1) + (3 - x) ** 2 - 2**y % 7 + x // 4,
        lambda x, y: -x @ abs(y).T + np.ones((3, 3)) * (x @ y.mT),
        lambda x, y: (x > 3) & ~(y == 2) | (x <= y) ^ (x != 5),
        lambda x, y: (x.astype(np.int32) << 2 | 1) >> y.astype("int32") % 3,
        lambda x, y: np.float64(2) * x / x.shape[0] + np.arange(4.0) * y,
    ],
)
def test_operators_are_numpys(formula):
    x, y = np.arange(12.0).reshape(3, 4), np.arange(12.0)[::-1].reshape(3, 4)
    got, want = on_cpu(formula, x, y), formula(x, y)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1], np.s_[-1, ..., 2], np.s_[..., None, 1:], np.s_[:, ::-1, 3:0:-2], np.s_[None, 0, None, :99], np.s_[()],
        np.s_[[1, 0]], np.s_[:, [0, 2], [1, -1]], np.s_[[0, 1], :, [1, 3]], np.s_[0, :, [1, 3]], np.s_[:, 1, [[0], [3]]],
        np.s_[:, [0], None, [1]], np.s_[:, :, [0], ..., [1]], np.s_[:, []], np.s_[np.int64(1), np.array(2)],
    ],
    ids=str,
)  # fmt: skip
def test_subscripts_are_numpys(key):
    np.testing.assert_array_equal(on_cpu(lambda x: x[key], X), X[key], strict=True)


@pytest.mark.parametrize("key", [np.s_[0, 0, 0, 0, 0], np.s_[..., 0, ...], np.s_[True]], ids=range(3))
def test_other_subscripts_are_refused(key):
    with pytest.raises(IndexError):
        on_cpu(lambda x: x[key], X)


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_a_function_is_traced_once_for_all_values_of_its_named_axes(device):
    traces = []

    @sf.jit(axes={"x": ("n", None), "weights": {0: "n"}}, device=device)
    def weighted(x, weights, *, scale=1.0):
        traces.append(x.shape)
        return {"mean": (x * weights[:, None]).sum(0) * scale / x.shape[0], "rest": (x[1:], "kept")}

    for n in (5, 2, 9):
        x, weights = np.random.rand(n, 3), np.random.rand(n)
        got = weighted(x, weights)
        np.testing.assert_allclose(got["mean"], weights @ x / n)
        np.testing.assert_array_equal(got["rest"][0], x[1:])
    assert traces == [(sf.Size("n"), 3)] and got["rest"][1] == "kept"
    np.testing.assert_allclose(weighted(x, weights, scale=2.0)["mean"], 2 * got["mean"])
    with pytest.raises(sf.Error, match="'n' is both 9 and 8"):
        weighted(x, weights[1:])


def test_arguments_that_compare_equal_are_traced_apart():
    inverse = sf.jit(lambda x, zero: 1.0 / (x * zero), device="cpu")
    assert [inverse(np.ones(()), zero) for zero in (0.0, -0.0)] == [np.inf, -np.inf]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "float64"])
@pytest.mark.parametrize("view", [np.s_[:, ::2], np.s_[::-1, 1:], np.s_[2], np.s_[:0], np.s_[:, 1]], ids=str)
def test_strided_arrays_are_read_where_they_lie(dtype, view):
    x = (np.arange(24).reshape(4, 6) - 3).astype(dtype)[view]
    for array in (x, x.T, np.broadcast_to(x, (2, *x.shape))):
        np.testing.assert_array_equal(on_cpu(lambda x: x, array), array, strict=True)
        with sf.Graph() as g:
            g.output("y", sf.input("x", dtype, array.shape))
        np.testing.assert_array_equal(g.compile("cpu").run({"x": array})["y"], array)


def test_results_cross_without_a_copy_and_share_nothing_with_a_program():
    with sf.Graph() as g:
        x = sf.input("x", sf.F64, [3])
        g.output("same", x)
        g.output("kept", sf.weight("w", sf.F64, [3]))
    given, weight = np.arange(3.0), np.ones(3)
    program = g.compile("cpu")
    program.set("w", weight)
    outputs = program.run({"x": given})
    assert np.shares_memory(np.from_dlpack(outputs["same"]), np.from_dlpack(outputs["same"]))
    given[:] = weight[:] = np.from_dlpack(outputs["kept"])[:] = np.from_dlpack(program.get("w"))[:] = 7
    assert np.asarray(outputs["same"]).tolist() == [0, 1, 2]
    assert np.asarray(program.run({"x": given})["kept"]).tolist() == [1, 1, 1]


def test_a_loop_and_its_gradient():
    def product(x):
        def body():
            state = sf.carry(sf.ones(x.dtype, []))
            state.next(state * x.each())
            return [state.last()]

        [total] = sf.loop(body)
        return total, total.grad([x])[0]

    total, slopes = on_cpu(product, np.array([2.0, 3.0, 4.0]))
    assert total == 24 and slopes.tolist() == [12, 8, 6]


def test_a_graph_is_saved_and_loaded_with_its_weights(tmp_path):
    with sf.Graph() as g:
        g.output("y", sf.input("x", "f32", ["n", 2], range=(0, 1)) @ sf.weight("w", np.float32, [2]))
    g.weights["w"] = np.array([9, 1, 2], np.float32)[1:]
    g.save(tmp_path / "graph.ron")
    outputs = sf.load(tmp_path / "graph.ron").compile("cpu").run({"x": np.ones((3, 2), np.float32)})
    assert np.asarray(outputs["y"]).tolist() == [3, 3, 3]
    with pytest.raises(FileNotFoundError):
        sf.load(tmp_path / "none.onnx")


def test_an_onnx_model_loads(tmp_path):
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> g (float[n, 2] x) => (float[n, 2] y) <float[2] b = {1, -5}> '
        "{ sum = Add(x, b) y = Relu(sum) }"
    )
    onnx.save(model, tmp_path / "model.onnx")
    outputs = sf.load(tmp_path / "model.onnx").compile("cpu").run({"x": np.ones((1, 2), np.float32)})
    assert np.asarray(outputs["y"]).tolist() == [[2, 0]]


def test_reports_name_the_users_lines():
    softmax = sf.jit(lambda x: x.softmax(), device="emulated")
    here = f"test_package.py:{inspect.currentframe().f_lineno - 1}"
    x = np.zeros((4, 256), np.float32)
    for report in (softmax.explain(x), softmax.profile(x), softmax.trace(x).explain(arch=80)):
        assert here in str(report)
        assert report._repr_html_().startswith("<iframe") and "&lt;script" in report._repr_html_()
    assert softmax.explain(x).data()["launches"] == 1


def test_a_mistake_is_raised_at_its_line_and_leaves_the_graph_usable():
    with sf.Graph() as g:
        x = sf.input("x", sf.F32, [2, 3])
        with pytest.raises(sf.Error) as raised:
            x @ x
        assert f"test_package.py:{raised.tb.tb_lineno}" in str(raised.value)
        for mistake in (lambda: bool(x > 0), lambda: x.cast("datetime64"), lambda: range(g.size("n"))):
            with pytest.raises(sf.Error):
                mistake()
        with pytest.raises(TypeError):
            x + object()
        g.output("y", x.take(sf.input("i", sf.I64, [])))
    with pytest.raises(sf.Error, match="unknown field `strictt`"):
        g.compile("cpu", strictt=True)
    with pytest.raises(sf.Fault, match=r"(?s)index 2 is out of range.*test_package\.py"):
        g.compile("cpu").run({"x": np.zeros((2, 3), np.float32), "i": 2})
    with pytest.raises(sf.Error, match="has no graph"):
        sf.zeros(sf.F32, [1])


def test_a_run_frees_the_interpreter_and_yields_to_ctrl_c():
    script = """if True:
        import signal, threading, symfuse as sf
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        with sf.Graph() as g:
            def body():
                state = sf.carry(sf.ones(sf.F32, [100_000]))
                state.next(state.sin())
                return [state.last()]
            g.output("y", sf.loop(body, 4_000_000)[0])
        program = g.compile("cpu")
        threading.Timer(0.3, print, ["another thread ran"], {"flush": True}).start()
        program.run()
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "another thread ran\n"
            os.kill(child.pid, signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


def test_a_forked_child_can_compute():
    script = """if True:
        import multiprocessing, numpy as np, symfuse as sf
        def total(_): return float(sf.jit(lambda x: x.sum(), device="cpu")(np.ones(1 << 20)))
        total(0)
        assert multiprocessing.get_context("fork").Pool(1).map(total, [0]) == [1 << 20]
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_command_runs_and_needs_no_pytorch():
    command = [sys.executable, "-m", "symfuse", "run", ROOT / "graphs/mlp.ron", "--device", "cpu"]
    assert "device: cpu" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert subprocess.run([*command, "--size", "x"], capture_output=True, check=False).returncode == 2
    subprocess.run([sys.executable, "-c", "import symfuse, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("page", ["python.md", "pytorch.md"])
def test_the_manuals_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "manual"})  # noqa: S102


def test_a_built_program_runs_within_its_bounds(tmp_path):
    with sf.Graph() as graph:
        x = sf.input("x", sf.F32, [graph.size("n")])
        graph.output("y", x * sf.weight("w", sf.F32, []))
    graph.weights["w"] = np.array(3, np.float32)
    graph.build(tmp_path / "model.symfuse", {"n": range(1, 4)}, arch=["emulated"])
    with pytest.raises(sf.Error, match="allow_kernels"):
        sf.Program.from_file(tmp_path / "model.symfuse", "emulated")
    program = sf.Program.from_file(tmp_path / "model.symfuse", "emulated", allow_kernels=True)
    assert np.asarray(program.run({"x": np.ones(2, np.float32)})["y"]).tolist() == [3, 3]
    with pytest.raises(sf.Error, match="built for 1 to 3"):
        program.run({"x": np.ones(4, np.float32)})


def test_fp8_rounds_to_nearest_and_saturates():
    rounded = sf.jit(lambda x: x.cast(sf.F8E4M3).cast(sf.F32))(np.array([1.07, -1e6], np.float32))
    assert np.asarray(rounded).tolist() == [1.125, -448]
