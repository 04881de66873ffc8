"""Random numbers, from a Philox4x32-10 of this script's own, and the operations for debugging."""

import numpy as np
from table import Floats, Table


def word(position: int, key: int) -> int:
    """The 64 bits at `position` in the stream of `key`."""
    a, b, c, d = position // 2 % 2**32, position >> 33, 0, 0
    for step in range(10):
        (high, low), (other_high, other_low) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        first, second = (key + step * 0x9E3779B9) % 2**32, ((key >> 32) + step * 0xBB67AE85) % 2**32
        a, b, c, d = other_high ^ b ^ first, other_low, high ^ d ^ second, low
    return d << 32 | c if position % 2 else b << 32 | a


def words(count: int, seed: int = 0, draw: int = 0, run: int = 0) -> list[int]:
    return [word(position, (word(draw, seed) + run) % 2**64) for position in range(count)]


def unit(count: int, seed: int = 0, draw: int = 0, run: int = 0) -> Floats:
    halves = np.array(words(count, seed, draw, run), "<u8").view("<u4")[:count]
    return (halves >> 8) / 2**24


t = Table(__file__)
x, p = t.floats(3, 5), t.floats(5, low=0, high=1).astype(np.float32)

t.case("Uniform(F32, [3, 5], -1, 3)", (unit(15) * 4 - 1).reshape(3, 5).astype(np.float32), runs=1)
t.case("Uniform(F32, [5])", unit(5, seed=7, run=2).astype(np.float32), nodes=dict(seed="Seed(7)"), runs=3)
normal = np.sqrt(-2 * np.log(1 - unit(9))) * np.cos(2 * np.pi * unit(9, draw=1))
t.case("Normal(F32, [9], 5, 0.5)", (normal * 0.5 + 5).astype(np.float32), runs=1)
t.case("Integers(I8, [9], -100, 100)", np.array([bits % 200 - 100 for bits in words(9)], np.int8), runs=1)
t.case("Bernoulli([3, 5], $p)", unit(15).reshape(3, 5) < p, runs=1, p=p)
t.case("Dropout($x, 0.25)", np.where(unit(15).reshape(3, 5) < 0.25, 0, x / 0.75), runs=1, x=x)
for seed in None, 11:
    keys = [word(draw, 0) if seed is None else word(axis, seed) for draw, axis in enumerate([1, 0])]
    by_query, by_key = (np.array([word(at, key) for at in range(3)], "<u8").view("<u4") for key in keys)
    mixed = (by_query[:3, None] ^ by_key[:5]) * np.uint32(0x9E3779B1)
    factors = np.where((mixed ^ mixed >> 15) * np.uint32(0x85EBCA77) < 2**30, 0, 1 / 0.75).astype(np.float32)
    if seed is None:
        t.case("AttentionDropout(F32, [3, 5], 0.25)", factors, runs=1)
    else:
        t.case("AttentionDropout(F32, [3, 5], 0.25, $seed)", factors, runs=1, seed=np.array(seed))
logits = x.astype(np.float32)
t.case("Categorical($x)", (x - np.log(-np.log(unit(15).reshape(3, 5)))).argmax(-1), runs=1, x=logits)
# A concentration that is not positive has no distribution. `cases/random.rs` tests the draws of the others.
t.case("Gamma($x)", np.full(2, np.nan, np.float32), runs=1, x=np.array([0, -1], np.float32))

t.case("CheckFinite($x)", x, x=x)
t.case('Print($x, "printed by the table of operations")', x[0], gradient=False, x=x[0])

t.save()
