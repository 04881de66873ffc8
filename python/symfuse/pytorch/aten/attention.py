"""The operators that `scaled_dot_product_attention` chooses among, and their gradients.

Each gives the result and the log-sum-exp of each query's scores, in a shape of its own, and then things that only its own
kernels need.
"""

import math
from dataclasses import dataclass
from typing import Any

import symfuse as sf
from symfuse import DType, Tensor

from .. import attention as declarations  # noqa: F401  of our own operators
from ..registry import Call, Unsupported, lowers
from .common import cast, operand, widened


@dataclass
class Attention:
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    last_sees_all: bool = False
    """Whether the causal mask lines the last query up with the last key, rather than the first with the first."""
    seed: Tensor | None = None
    """That of the dropout. PyTorch's own operators keep theirs to themselves."""

    def __post_init__(self) -> None:
        if self.dropout != 0 and self.seed is None:
            raise Unsupported("it draws its own dropout")
        if self.q.shape[-3] != self.k.shape[-3] and not all(isinstance(it.shape[-3], int) for it in (self.q, self.k)):
            raise Unsupported("it shares a symbolic number of heads")

    def is_seen(self) -> Tensor:
        queries, keys = self.q.shape[-2], self.k.shape[-2]
        return sf.ones(DType.Bool, [queries, keys]).tril(keys - queries if self.last_sees_all else 0)

    def factors(self) -> Tensor | None:
        shape = [*self.q.shape[:-1], self.k.shape[-2]]
        return (
            None if self.seed is None else sf.attention_dropout(widened(self.q).dtype, shape, self.dropout, self.seed)
        )

    def forward(self, call: Call) -> list[Any]:
        mask, is_causal = self.bias, self.is_causal
        if is_causal and not self.last_sees_all and self.q.shape[-2] != self.k.shape[-2]:
            mask, is_causal = self.is_seen() if mask is None else self.is_seen().where(mask, -math.inf), False
        is_grouped = self.q.shape[-3] != self.k.shape[-3]
        options = mask, is_causal, self.scale, is_grouped, self.factors()
        result, logsumexp = self.q.attention_with_logsumexp(self.k, self.v, *options)

        def statistics() -> Tensor:
            shape = call.shape_of(call.results[1])
            if 0 in shape:
                return logsumexp
            length = shape[logsumexp.ndim - 1]
            return logsumexp if length == logsumexp.shape[-1] else logsumexp.pad(-1, 0, length - logsumexp.shape[-1])

        return [result, statistics, *[None] * (len(call.results) - 2)]

    def backward(self, dy: Tensor, y: Tensor, logsumexp: Tensor) -> list[Any]:
        """The gradients of the queries, the keys, the values and the bias."""
        q, dtype = self.q, self.q.dtype
        run = 1 if q.shape[-3] == self.k.shape[-3] else q.shape[-3] // self.k.shape[-3]
        k, v = (it if run == 1 else it.repeat(-3, run) for it in (self.k, self.v))
        wide = widened(q).dtype
        scale = operand(q.shape[-1], wide).rsqrt() if self.scale is None else operand(self.scale, wide)
        scores = (widened(q) @ widened(k).mT) * scale
        scores = scores if self.bias is None else scores + cast(self.bias, wide)
        scores = self.is_seen().where(scores, -math.inf) if self.is_causal else scores
        logsumexp = logsumexp.reshape([*q.shape[:-2], -1]).narrow(-1, 0, q.shape[-2])
        probabilities = (scores - cast(logsumexp, wide).unsqueeze(-1)).exp()
        weights, of_probabilities = probabilities, widened(dy) @ widened(v).mT
        if (factors := self.factors()) is not None:
            weights, of_probabilities = weights * factors, of_probabilities * factors
        of_scores = probabilities * (of_probabilities - (widened(dy) * widened(y)).sum(-1, True))
        of_products = cast(of_scores * scale, dtype)

        def over_its_heads(gradient: Tensor) -> Tensor:
            shape = [*gradient.shape[:-3], self.k.shape[-3], run, *gradient.shape[-2:]]
            return gradient if run == 1 else gradient.reshape(shape).sum(-3)

        def of_bias() -> Tensor:
            assert self.bias is not None
            shape = [1] * (of_scores.ndim - self.bias.ndim) + list(self.bias.shape)
            return of_scores.sum([axis for axis, extent in enumerate(shape) if extent == 1], True)

        of_keys, of_values = of_products.mT @ q, cast(weights, dtype).mT @ dy
        return [of_products @ k, over_its_heads(of_keys), over_its_heads(of_values), of_bias]


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def on_cpu(call: Call, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    dropout, is_causal, bias, scale = fields
    return Attention(q, k, v, bias, dropout, is_causal, scale).forward(call)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def on_cpu_backward(_: Call, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    y, logsumexp, dropout, is_causal, bias, scale = fields
    return Attention(q, k, v, bias, dropout, is_causal, scale).backward(dy, y, logsumexp)[:3]


@lowers("_scaled_dot_product_flash_attention")
def flash(call: Call, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    dropout, is_causal, wants_mask, scale = fields
    if wants_mask:
        raise Unsupported("it returns its mask")
    return Attention(q, k, v, None, dropout, is_causal, scale, last_sees_all=True).forward(call)


@lowers("_scaled_dot_product_flash_attention_backward")
def flash_backward(_: Call, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    y, logsumexp, *_unused, dropout, is_causal, _seed, _offset, scale = fields
    return Attention(q, k, v, None, dropout, is_causal, scale, last_sees_all=True).backward(dy, y, logsumexp)[:3]


@lowers("_scaled_dot_product_efficient_attention")
def efficient(call: Call, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    bias, _wants_logsumexp, dropout, is_causal, scale = fields
    return Attention(q, k, v, bias, dropout, is_causal, scale).forward(call)


@lowers("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(_: Call, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    bias, y, logsumexp, _seed, _offset, dropout, _wanted, is_causal, scale = fields
    return Attention(q, k, v, bias, dropout, is_causal, scale).backward(dy, y, logsumexp)


@lowers("_scaled_dot_product_cudnn_attention")
def cudnn(call: Call, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    bias, _wants_logsumexp, dropout, is_causal, wants_mask, scale = fields
    if wants_mask:
        raise Unsupported("it returns its mask")
    return Attention(q, k, v, bias, dropout, is_causal, scale).forward(call)


@lowers("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(_: Call, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    y, logsumexp, _seed, _offset, bias, *_unused, dropout, is_causal, scale = fields
    return Attention(q, k, v, bias, dropout, is_causal, scale).backward(dy, y, logsumexp)[:3]


@lowers("symfuse.dropout_attention")
def with_dropout(call: Call, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> list[Any]:
    bias, seed, dropout, is_causal, scale = fields
    return Attention(q, k, v, bias, dropout, is_causal, scale, seed=seed).forward(call)


@lowers("symfuse.dropout_attention_backward")
def with_dropout_backward(call: Call, dy: Tensor, y: Tensor, logsumexp: Tensor, *fields: Any) -> list[Any]:
    q, k, v, bias, seed, dropout, is_causal, scale = fields
    gradients = Attention(q, k, v, bias, dropout, is_causal, scale, seed=seed).backward(dy, y, logsumexp)
    return gradients[: len(call.results)]
