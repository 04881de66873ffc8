"""Keeps `scaled_dot_product_attention` one operator, where PyTorch would spell it out before we see it or draw its dropout.

On a GPU, PyTorch's fused kernels refuse a mask whose last axis has a stride other than 1, as a broadcast one has. It then
computes all the scores in `f32`, and the gradient saves them. Our kernels take any mask, and never make the copy below.

With dropout it becomes an operator of our own, whose two passes get the same seed.
"""

import math
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

from .. import Error

_ONLY_LOWERED = "attention with dropout runs only on a device of symfuse's"


@torch.library.custom_op("symfuse::dropout_attention", mutates_args=())
def dropout_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    seed: torch.Tensor,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, with its heads side by side, and the log-sum-exp of each query's scores."""
    raise Error(_ONLY_LOWERED)


@torch.library.custom_op("symfuse::dropout_attention_backward", mutates_args=())
def dropout_attention_backward(
    dy: torch.Tensor,
    y: torch.Tensor,
    logsumexp: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    seed: torch.Tensor,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> list[torch.Tensor]:
    """The gradients of `q`, `k`, `v` and any `bias`."""
    raise Error(_ONLY_LOWERED)


@dropout_attention.register_fake
def _results(q: torch.Tensor, _: torch.Tensor, v: torch.Tensor, *__: Any) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, queries, _width = q.shape
    y = q.new_empty([batch, queries, heads, v.shape[-1]]).transpose(1, 2)
    return y, q.new_empty([batch, heads, queries], dtype=torch.promote_types(q.dtype, torch.float32))


@dropout_attention_backward.register_fake
def _gradients(*arguments: Any) -> list[torch.Tensor]:
    return [torch.empty_like(it) for it in arguments[3:7] if it is not None]


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _pull_back(ctx: Any, dy: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    gradients = dropout_attention_backward(dy, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (8 - len(gradients))


dropout_attention.register_autograd(_pull_back, setup_context=_remember)


def keep_attention_whole(module: GraphModule) -> None:
    """Changes the graph that Dynamo has captured."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        node.target = whole_attention
    for node in module.graph.find_nodes(op="call_function", target=multi_head_attention_forward):
        node.target = whole_multi_head_attention
    module.recompile()


def whole_multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    return _with_whole_attention(multi_head_attention_forward)(*args, **kwargs)


@cache
def _with_whole_attention(original: Any) -> Any:
    """PyTorch's own code, in which the name of its attention stands for ours."""
    names = original.__globals__ | {"scaled_dot_product_attention": whole_attention}
    names[original.__name__] = FunctionType(original.__code__, names, original.__name__, original.__defaults__)
    return names[original.__name__]


def whole_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    heads = query, key, value
    has_plain_heads = all(it.ndim == 4 and it.shape[0] == query.shape[0] for it in heads) and (
        key.shape[1] == value.shape[1] == query.shape[1] or _shares_heads(*heads)
    )
    if dropout_p == 0 or not has_plain_heads or query.device.type not in ("cpu", "cuda"):
        return _with_dense_mask(*heads, attn_mask, dropout_p, is_causal, **options)
    # This checks the arguments, and has the dtype that autocast gives. On a CPU, dropout makes the result contiguous.
    plain = _with_dense_mask(*heads, attn_mask, 0.0, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(plain.dtype)
    seed = torch.randint(2**62, (), device=query.device)
    narrowed = (it.to(plain.dtype) for it in heads)
    y, _ = dropout_attention(*narrowed, attn_mask, seed, dropout_p, is_causal, options.get("scale"))
    return y if query.is_cuda and not plain.is_contiguous() else y.contiguous()


def _shares_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    counts = [it.shape[1] for it in (query, key, value)]
    return all(isinstance(count, int) for count in counts) and counts[0] > counts[1] == counts[2]


def _with_dense_mask(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if attn_mask is None or not query.is_cuda or attn_mask.ndim == 0 or attn_mask.stride(-1) == 1:
        return scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    dense = attn_mask.clone(memory_format=torch.contiguous_format)
    # The result has the strides that it would have had from the spelled-out form.
    return scaled_dot_product_attention(query, key, value, dense, *args, **kwargs).contiguous()
