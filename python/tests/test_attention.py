"""Attention, in each of the operators that PyTorch chooses among."""

import pytest
import symfuse
import torch
import torch.nn.functional as F
from judging import assert_same, compiled
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("form", ["plain", "causal", "oblong", "grouped", "bias"])
def test_attention_and_its_gradients(device, backend, form):
    refused = {"oblong": SDPBackend.FLASH_ATTENTION, "bias": SDPBackend.FLASH_ATTENTION, "grouped": BACKENDS[2]}
    if backend is refused.get(form) if device == "cuda" else backend is not SDPBackend.FLASH_ATTENTION:
        pytest.skip("PyTorch has no such kernel, or it is covered by its parts")
    dtype, tolerance = (torch.float16, 2e-2) if device == "cuda" else (torch.float32, 1e-4)
    keys, heads = 72 if form in ("oblong", "bias") else 40, 2 if form == "grouped" else 4
    q, k, v = (
        torch.randn(2, *size, 16, dtype=dtype).transpose(1, 2) for size in [(40, 4), (keys, heads), (keys, heads)]
    )
    bias = torch.randn(2, 1, 40, keys, dtype=dtype).requires_grad_(backend is BACKENDS[2]) if form == "bias" else None

    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(
            q, k, v, bias, is_causal=form in ("causal", "oblong"), enable_gqa=heads == 2
        )

    with sdpa_kernel(backend):
        assert_same(
            attend, device, q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), bias, tolerance=tolerance
        )


@pytest.mark.parametrize("form", ["plain", "causal", "grouped", "mask", "bias"])
def test_both_passes_drop_the_same_probabilities(device, form):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 2e-2)
    heads = 2 if form == "grouped" else 4
    q, k, v = (torch.randn(2, count, 48, 48, dtype=dtype, requires_grad=True) for count in (4, heads, heads))
    masks = {"mask": torch.rand(2, 1, 1, 48) < 0.8, "bias": torch.randn(4, 48, 48, dtype=dtype, requires_grad=True)}
    options = {"attn_mask": masks.get(form), "is_causal": form == "causal", "enable_gqa": heads == 2}
    attend = compiled(lambda v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, **options), device)

    def seeded(v):
        torch.manual_seed(1)
        return attend(v)

    # With the identity for its values, an attention gives its probabilities.
    identity = torch.eye(48, dtype=dtype).repeat(2, heads, 1, 1).requires_grad_()
    probabilities = F.scaled_dot_product_attention(q, k, identity, **options)
    is_kept = seeded(identity) != 0
    assert 0.73 < is_kept[probabilities > 1e-4].float().mean() < 0.77
    assert not torch.equal(attend(identity) != 0, is_kept)

    got, want = seeded(v), probabilities * is_kept / 0.75 @ v.repeat_interleave(4 // heads, 1)
    sources = [q, k, v, masks["bias"]] if form == "bias" else [q, k, v]
    results = ([y, *torch.autograd.grad(y.float().sin().sum(), sources)] for y in (got, want))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_neither_pass_stores_its_scores(monkeypatch, rate):
    plans, compile_graph = [], symfuse.Graph.compile
    monkeypatch.setattr(
        symfuse.Graph, "compile", lambda g, *a, **k: plans.append(g.explain().data()) or compile_graph(g, *a, **k)
    )
    q, k, v = (torch.randn(1, 2, 256, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    attend = compiled(lambda *heads: F.scaled_dot_product_attention(*heads, dropout_p=rate, is_causal=True), "cpu")
    attend(q, k, v).sum().backward()
    assert len(plans) == 2 and max(plan["arena_bytes"] for plan in plans) < 256 * 256


def test_a_broadcast_mask(device):
    dtype, tolerance = (torch.float16, 2e-2) if device == "cuda" else (torch.float32, 1e-4)
    q, k, v = (torch.randn(2, 40, 4, 16, dtype=dtype).transpose(1, 2).requires_grad_() for _ in range(3))
    bias = torch.randn(2, 1, 40, 1, dtype=dtype)

    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias.expand(2, 1, 40, 40))

    assert_same(attend, device, q, k, v, bias, tolerance=tolerance)


def test_a_transformer_layer_trains_with_its_dropout(device, monkeypatch):
    seeds, draw = [], symfuse.attention_dropout
    monkeypatch.setattr(symfuse, "attention_dropout", lambda *args: seeds.append(args[-1]) or draw(*args))
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    compiled(layer, device)(torch.randn(2, 40, 32)).square().sum().backward()
    assert len(seeds) == 2 and all(parameter.grad.isfinite().all() for parameter in layer.parameters())
