"""Random numbers. They are ours, from a key that PyTorch's generator draws for each call."""

from typing import Any

import symfuse as sf
from symfuse import Tensor

from ..registry import Call, lowers
from .common import operand, widened


@lowers("rand rand_like")
def rand(call: Call, *_: Any) -> Tensor:
    return sf.uniform(call.dtype, call.shape)


@lowers("uniform")
def uniform(call: Call, _: Tensor, low: float, high: float) -> Tensor:
    return sf.uniform(call.dtype, call.shape, low, high)


@lowers("randn randn_like")
def randn(call: Call, *_: Any) -> Tensor:
    return sf.normal(call.dtype, call.shape)


@lowers("normal_functional")
def normal(call: Call, _: Tensor, mean: float, std: float) -> Tensor:
    return sf.normal(call.dtype, call.shape, mean, std)


@lowers("randint.low")
def randint_between(call: Call, low: Any, high: Any, _: Any) -> Tensor:
    return sf.integers(sf.I64, call.shape, low, high)


@lowers("randint")
def randint(call: Call, high: Any, shape: Any) -> Tensor:
    return randint_between(call, 0, high, shape)


@lowers("bernoulli bernoulli.p bernoulli.Tensor")
def bernoulli(call: Call, *arguments: Any) -> Tensor:
    return sf.bernoulli(call.shape, arguments[-1])


@lowers("native_dropout")
def dropout(call: Call, x: Tensor, rate: float, is_training: bool | None) -> list[Tensor]:
    if is_training is False:
        return [x, sf.ones(sf.BOOL, call.shape)]
    is_kept = ~sf.bernoulli(call.shape, rate)
    return [dropout_backward(call, x, is_kept, 0.0 if rate == 1 else 1 / (1 - rate)), is_kept]


@lowers("native_dropout_backward")
def dropout_backward(_: Call, dy: Tensor, is_kept: Tensor, scale: float) -> Tensor:
    dy = widened(dy)
    return dy * (is_kept.cast(dy.dtype) * operand(scale, dy.dtype))
