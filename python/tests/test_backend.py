"""What `torch.compile(backend="symfuse")` promises beyond the value of each operator."""

import copy
import warnings

import pytest
import symfuse
import torch
import torch.nn.functional as F
from judging import assert_same, compiled
from symfuse.pytorch import FallbackWarning
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("tests::reversed_rows", mutates_args=())
def reversed_rows(x: torch.Tensor) -> torch.Tensor:
    """Its strides are not those that it says, as happens with custom operators."""
    return x.flip(0).t().contiguous().t()


reversed_rows.register_fake(lambda x: x.new_empty(x.shape))


@pytest.fixture
def programs(monkeypatch):
    """The options of each program that is compiled."""
    seen, compile_graph = [], symfuse.Graph.compile
    monkeypatch.setattr(
        symfuse.Graph, "compile", lambda g, *a, **options: seen.append(options) or compile_graph(g, *a, **options)
    )
    return seen


def test_inputs_may_lie_anyhow(device):
    base = torch.randn(8, 12)
    inputs = base.t()[:6, :4], base[1:7, 1::3], base[0, :4].expand(6, 4), base.flatten()[1:25].view(6, 4), base[0, 0]
    assert_same(lambda *all: [sum(all), *(x * 2 for x in all)], device, *inputs)


def test_an_address_may_lose_its_alignment_after_compiling(device):
    add = compiled(lambda x: x.add_(1) * 2, device)
    base = torch.zeros(40)
    for start in (0, 1, 3):
        torch.testing.assert_close(add(base[start : start + 32]), 2 * base[start : start + 32])
    assert base[:36].tolist() == [1, 2, 2] + [3] * 29 + [2, 1, 1, 0]


def test_results_have_eager_strides_and_aliasing(device):
    def function(x, image):
        y = x.t() + 1
        return y, y[1:], y.t(), x.view(-1), x.clone(), x + 0, y.sum(0).expand(3, -1), F.avg_pool2d(image, 2).relu()

    image = torch.randn(2, 8, 4, 4).to(memory_format=torch.channels_last)
    assert_same(function, device, torch.randn(4, 5), image)


def test_a_cache_is_written_in_place(device):
    def step(cache, counts, position, key):
        cache.index_copy_(1, position, key)
        counts[::2] += 1
        return cache.sum(1)

    ours, theirs = ([torch.zeros(2, 6, 8), torch.zeros(4)] for _ in range(2))
    address, fast = ours[0].data_ptr(), compiled(step, device)
    for position in range(3):
        given = torch.tensor([position]), torch.randn(2, 1, 8)
        torch.testing.assert_close(fast(*ours, *given), step(*theirs, *given))
    torch.testing.assert_close(ours, theirs)
    assert ours[0].data_ptr() == address


def test_tensors_with_gaps_are_written(device):
    def function(window, x):
        y = x.clone()
        y[1:, ::2] = window.mul_(2)
        return y

    base, x = torch.ones(4, 6), torch.zeros(4, 6)
    assert compiled(function, device)(base[1:, 1::2], x)[3].tolist() == [2, 0] * 3 and base[1].tolist() == [1, 2] * 3


def test_what_is_not_lowered_runs_in_pytorch_and_is_listed_once(device):
    def function(x):
        y = reversed_rows(x.sin()).cos()
        return reversed_rows(torch.special.airy_ai(y) + 1) * y.sum()

    x = torch.randn(4, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(compiled(function, device, fallback=True)(x), function(x))
    [message] = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    assert message.count("tests.reversed_rows") == 1 and "airy_ai" in message and "sin" not in message
    with pytest.raises(BackendCompilerFailed, match=r"tests\.reversed_rows"):
        compiled(function, device)(x)


@pytest.mark.filterwarnings("ignore::symfuse.pytorch.FallbackWarning")
def test_sizes_may_depend_on_data(device):
    fast = compiled(lambda x: (x[x > 0].exp() / (x > 0).sum().item()).flip(0), device, fallback=True)
    for x in (torch.randn(9), torch.ones(9), -torch.ones(9)):
        torch.testing.assert_close(fast(x), (x[x > 0].exp() / (x > 0).sum()).flip(0))


def test_dynamic_sizes_compile_once(device, programs):
    def function(x, weight, shift):
        y = F.pad(x[:, 1:] @ weight, (0, 0, 1, 0)).transpose(0, 1).softmax(0) * x.shape[1] ** -0.5
        return y.reshape(-1)[::2] + torch.arange((y.numel() + 1) // 2, device=x.device) + shift

    fast, weight = compiled(function, device, dynamic=True), torch.randn(4, 6, requires_grad=True)
    counts = []
    for batch, length, shift in [(3, 7, 2), (5, 9, -4), (2, 33, 11)]:
        x = torch.randn(batch, length + 2, 4)[:, 2:]
        got, want = fast(x, weight, shift), function(x, weight, shift)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sin().sum(), weight) for y in (got, want)), atol=1e-4, rtol=1e-4
        )
        counts.append(len(programs))
    # Beside a GPU, the arithmetic on sizes has programs of its own on the CPU.
    assert counts == [counts[0] if device == "cuda" else 2] * 3


def convnet():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, groups=8)
    return nn.Sequential(*layers, nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2), nn.Flatten(), nn.Linear(128, 5))


def test_training_keeps_running_statistics(device):
    model, x = convnet(), torch.randn(4, 3, 16, 16)
    ours, theirs = copy.deepcopy(model), copy.deepcopy(model)
    compiled(ours, device)(x), theirs(x)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert_same(model, device, x, tolerance=1e-3)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_parameter_that_changes_is_never_stale(device, freeze):
    model, other, x = convnet().eval(), convnet().eval(), torch.randn(2, 3, 16, 16)
    fast = compiled(model, device, freeze=freeze)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[1].running_var.add_(3),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: [setattr(model[0].weight, "data", torch.randn(8, 3, 3, 3)) for _ in range(2)],
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(8, 3, 3, 3))),
        lambda: None if freeze else model[0].weight.data.neg_(),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


def test_autocast(device):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8))
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        assert_same(model, device, torch.randn(4, 16), tolerance=5e-2)


def test_random_numbers_follow_the_seed(device):
    fast = compiled(lambda x: (F.dropout(x, 0.25), torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)), device)
    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    torch.testing.assert_close(fast(x), first, rtol=0, atol=0)
    assert not any(map(torch.equal, [*first, first[1]], [*second, first[2]]))
    means = torch.stack([(first[0] == 0).float().mean(), first[1].mean(), first[3].std()])
    torch.testing.assert_close(means, torch.tensor([0.25, 0.5, 1]), atol=0.05, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(first[0].sum(), x)[0], first[0].detach())


@pytest.mark.filterwarnings("ignore::symfuse.pytorch.FallbackWarning")
def test_activation_checkpointing(device):
    x = torch.randn(8, 8, requires_grad=True)
    assert_same(lambda x: checkpoint(lambda x: (x @ x).tanh() @ x, x, use_reentrant=False), device, x)
    dropped = compiled(lambda x: checkpoint(F.dropout, x, use_reentrant=False), device, fallback=True)(x)
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), x)[0], 2.0 * (dropped != 0))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "make", [torch.optim.AdamW, lambda *a, **k: torch.optim.SGD(*a, momentum=0.9, **k)], ids=["adamw", "sgd"]
)
def test_a_compiled_optimiser_step(device, make, foreach):
    ours = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    theirs, x = copy.deepcopy(ours), torch.randn(5, 4)
    optimisers = [make(model.parameters(), lr=0.1, foreach=foreach) for model in (ours, theirs)]
    fast = torch.compile(optimisers[0].step, backend="symfuse", options={"device": device, "fallback": False})
    for _ in range(3):
        for model, step in ((ours, fast), (theirs, optimisers[1].step)):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)


def test_options_and_pytorchs_settings_reach_the_compiler(programs, request):
    x = torch.randn(4, 4)
    compiled(lambda x: x @ x, "cpu", strict=True)(x)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = False
    compiled(lambda x: x @ x, "cpu")(x)
    compiled(lambda x: F.conv1d(x[None], x[..., None]), "cpu")(x)
    assert [(options["tf32"], options.get("strict")) for options in programs] == [
        (False, True),
        (True, None),
        (False, None),
    ]
    with pytest.raises(BackendCompilerFailed, match="unknown field `strictt`"):
        compiled(lambda x: x + 1, "cpu", strictt=True)(x)


@pytest.mark.parametrize("host", ["cpu", "emulated"])
def test_an_index_out_of_range_is_raised_with_its_line(host):
    fast = compiled(lambda x, at: x[at], host)
    with pytest.raises(symfuse.Fault, match=r"(?s)index 7 .*test_backend\.py"):
        fast(torch.ones(3), torch.tensor([7]))
    assert fast(torch.ones(3), torch.tensor([2])) == 1


def test_tensors_cross_to_a_traced_function(device):
    x = torch.randn(6, 8, dtype=torch.bfloat16)
    doubled = symfuse.jit(lambda x: x * 2, device=device)
    for view in (x, x.t(), x[1:, 3::2], x.flatten()[1:]):
        torch.testing.assert_close(doubled(view), view * 2)
