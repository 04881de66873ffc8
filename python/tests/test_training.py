"""What training keeps in memory between and within its passes."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from judging import assert_same, compiled
from symfuse.pytorch import logits
from torch import nn


def saved_by(function, *inputs):
    """The tensors that the forward pass makes for the backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    given = {x.data_ptr() for x in [*inputs, *getattr(function, "parameters", list)()]}
    return [x for x in saved if x.data_ptr() not in given]


def test_a_gradient_takes_the_place_of_a_saved_activation(device, monkeypatch):
    if device == "cpu":
        pytest.skip("it has no plan to cut into phases")
    layers, shape = 8, (2048, 1024)

    def model(x, *weights):
        for weight in weights:
            x = (x * weight).cumsum(-1) / 32
        return x.sum()

    held, peaks, allocate = {}, [], torch.empty_strided

    def counted(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor:
            storage = tensor.untyped_storage()
            held[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, held.pop, storage.data_ptr(), None)
            peaks.append(sum(held.values()))
        return tensor

    x, *weights = [torch.randn(shape, requires_grad=at > 0) for at in range(layers + 1)]
    want = torch.autograd.grad(model(x, *weights), weights)
    monkeypatch.setattr(torch, "empty_strided", counted)
    got = torch.autograd.grad(compiled(model, device)(x, *weights), weights)
    assert all((ours - theirs).norm() < 1e-4 * theirs.norm() for ours, theirs in zip(got, want, strict=True))
    assert layers * x.nbytes <= max(peaks) <= (layers + 4) * x.nbytes


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "norm", [lambda: nn.BatchNorm2d(8), lambda: nn.GroupNorm(2, 8), lambda: nn.LayerNorm(6)], ids=["batch", "group", "layer"]
)
def test_a_norm_is_applied_again_for_its_activation(device, norm, dynamic):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), norm(), nn.SiLU(inplace=True), nn.Conv2d(8, 2, 1))
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    x = torch.randn(4, 3, 5, 6, requires_grad=True)
    assert_same(model, device, x, dynamic=dynamic, tolerance=1e-3)
    images = [it for it in saved_by(compiled(model, device, dynamic), x) if it.numel() == 4 * 8 * 5 * 6]
    assert len(images) == 2, "the inputs of the norm and of the convolution after it"


def test_a_half_is_saved_before_it_is_widened(device):
    def model(x, w):
        return F.layer_norm((x @ w).float(), [8]).sin()

    inputs = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(16, 4), (4, 8)]]
    assert [it.dtype for it in saved_by(compiled(model, device), *inputs) if it.numel() == 16 * 8] == [torch.bfloat16]


@pytest.mark.parametrize(
    "fields",
    [(3, 2, 1), (2,), (3, 1, 1), ((3, 2), (2, 3), (1, 0), (2, 1), True), (2, 3, 0, 1, True), (7, 1, 3)],
    ids=str,
)
def test_the_gradient_of_a_max_pool(device, fields):
    def model(x):
        return F.max_pool2d(x.relu(), *fields)

    x = torch.randn(2, 8, 9, 10, requires_grad=True)
    assert_same(model, device, x)
    assert torch.int64 not in [it.dtype for it in saved_by(compiled(model, device), x)]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_logits_are_not_saved(device, reduction, monkeypatch):
    monkeypatch.setattr(logits, "_MIN_RECOMPUTED_BYTES", 0)

    def model(x, w, b, labels):
        scores = (F.linear(x, w, b) / 5).tanh() * 5
        return 3 * F.cross_entropy(scores.flatten(0, 1), labels.flatten(), ignore_index=1, reduction=reduction)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 100, 8), (900, 8), (900,)]]
    labels = torch.randint(20, (3, 100))
    assert_same(model, device, *inputs, labels, tolerance=1e-3)
    assert max(it.numel() for it in saved_by(compiled(model, device), *inputs, labels)) <= 900 * 8


def test_logits_that_are_returned_have_their_own_gradient_too(device):
    def model(x, w, labels):
        scores = F.linear(x, w)
        return F.cross_entropy(scores, labels), scores

    x, w = (torch.randn(rows, 4, requires_grad=True) for rows in (64, 50))
    assert_same(model, device, x, w, torch.randint(50, (64,)))


def test_a_gradient_under_autocast_is_not_rounded(device):
    layer, x = nn.Linear(16, 8), torch.randint(-99, 99, (64, 16)).float()
    with torch.autocast(x.device.type, torch.bfloat16):
        y = compiled(layer, device)(x)
    y.backward(torch.ones_like(y))
    assert layer.weight.grad.is_contiguous() and layer.weight.grad.equal(x.sum(0).expand(8, 16))


def test_growing_concats_are_made_again(device):
    class Dense(nn.ModuleList):
        def forward(self, x):
            features = [x]
            for layer in self:
                features.append(layer(torch.cat(features, 1)))
            return torch.cat(features, 1).mean()

    model = Dense(nn.Sequential(nn.BatchNorm2d(8 * at), nn.ReLU(), nn.Conv2d(8 * at, 8, 1)) for at in range(1, 7))
    x = torch.randn(2, 8, 5, 5, requires_grad=True)
    assert_same(model, device, x, tolerance=1e-3)
    widest = [it for it in saved_by(compiled(model, device), x) if it.shape == (2, 48, 5, 5)]
    assert len(widest) == 1, "the input of the convolution, and not that of its norm"


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradients_of_slices(device, dynamic):
    def model(x):
        return torch.cat([-x[..., 3:], x[..., :3]], -1) * x[-1] * x[:, -2, None], x[1:-1, ::2], x[9:]

    assert_same(model, device, torch.randn(4, 5, 6, requires_grad=True), dynamic=dynamic)


@pytest.mark.parametrize("read", [lambda it: it.float(), lambda it: it[1:].float().sigmoid(), lambda it: it.clone() * 2])
def test_what_is_overwritten_is_not_read_again(device, read):
    def model(x, state):
        y = (x * read(state).sum(0)).sin() * read(state)[-1]
        state.add_(1)
        return y

    x, state = torch.randn(8, requires_grad=True), torch.randn(3, 8).bfloat16()
    got, want = (torch.autograd.grad(it(x, state.clone()).sum(), x) for it in (compiled(model, device), model))
    torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)


def test_logits_are_not_made_again_from_what_is_overwritten(device, monkeypatch):
    monkeypatch.setattr(logits, "_MIN_RECOMPUTED_BYTES", 0)

    def model(x, w, prior, labels):
        losses = F.cross_entropy(F.linear(x, w, prior), labels, reduction="none")
        prior.mul_(-3)
        return losses

    x, w = (torch.randn(rows, 4, requires_grad=True) for rows in (64, 50))
    prior, labels = torch.randn(50), torch.randint(50, (64,))
    routes = compiled(model, device), model
    torch.testing.assert_close(*(torch.autograd.grad(it(x, w, prior.clone(), labels).sum(), (x, w)) for it in routes))
