"""Write cases for the operators and types of quantised language models, in the form that reported.py does.

Expected values come from onnxruntime, which is the only definition of its own operators.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import int64 as i64
from numpy import uint8 as u8
from reported import FLOAT, Array, Graph, Operand, export

CASES: dict[str, Callable[[Graph], None]] = {}


def cases(**variants: dict[str, Any]) -> Callable[[Callable[..., None]], None]:
    """Adds a case for each of `variants`, which gives it its arguments."""

    def add(build: Callable[..., None]) -> None:
        for name, arguments in variants.items():
            CASES[f"{build.__name__}_{name}"] = partial(build, **arguments)

    return add


def contrib(g: Graph, kind: str, labels: str, *operands: Operand, **attributes: Any) -> None:
    """Adds one of onnxruntime's operators. Its results are outputs, except those whose label is `_`."""
    g.domains["com.microsoft"] = 1
    results = g.node(kind, len(labels.split()), *operands, domain="com.microsoft", **attributes)
    node = g.nodes[-1]
    for at, label in enumerate(labels.split()):
        if label == "_":
            node.output[at] = ""
        else:
            g.expect(label, results[at])


def given(g: Graph, *shape: int) -> str:
    return g.feed(g.normal(*shape))


def random_bytes(g: Graph, *shape: int) -> Array:
    return g.whole(0, 256, *shape, dtype=u8)


@cases(
    symmetric={},
    zeros={"zeros": "packed"},
    float_zeros={"zeros": "float"},
    ragged={"inputs": 80, "zeros": "packed"},
    two_bits={"bits": 2, "zeros": "packed"},
    eight_bits={"bits": 8, "zeros": "packed"},
)
def n_bits(g: Graph, inputs: int = 128, bits: int = 4, zeros: str = "") -> None:
    blocks = -(-inputs // 32)
    packed, floats = random_bytes(g, 48, -(-blocks * bits // 8)), g.uniform(0, 15, 48, blocks)
    weights = random_bytes(g, 48, blocks, 4 * bits), g.normal(48, blocks, std=2.0**-bits)
    points: dict[str, Operand] = {"": "", "packed": packed, "float": floats}
    operands = given(g, 2, 3, inputs), *weights, points[zeros], "", g.normal(48)
    contrib(g, "MatMulNBits", "y", *operands, K=inputs, N=48, bits=bits, block_size=32)


@cases(fp4={"quant_type": 0}, nf4={"quant_type": 1})
def bnb4(g: Graph, quant_type: int) -> None:
    operands = given(g, 3, 96), random_bytes(g, 24 * 48), g.uniform(0.1, 1, 36)
    contrib(g, "MatMulBnb4", "y", *operands, K=96, N=24, block_size=64, quant_type=quant_type)


@cases(int4={"dtype": ml_dtypes.int4}, uint4={"dtype": ml_dtypes.uint4}, bytes={"dtype": u8})
def gather_blocks(g: Graph, dtype: type) -> None:
    g.opset = 21
    ids, scales = g.feed(i64([[3, -1, 0], [7, 7, 2]])), g.normal(9, 4)
    codes, zeros = (random_bytes(g, 9, width // (2 if dtype is u8 else 1)).astype(dtype) for width in (64, 4))
    contrib(g, "GatherBlockQuantized", "plain", codes, ids, scales, block_size=16)
    contrib(g, "GatherBlockQuantized", "moved", codes, ids, scales, zeros, block_size=16)


@cases(
    int4={"dtype": ml_dtypes.int4},
    uint4={"dtype": ml_dtypes.uint4},
    int2={"dtype": ml_dtypes.int2},
    e4m3={"dtype": ml_dtypes.float8_e4m3fn},
    e5m2={"dtype": ml_dtypes.float8_e5m2},
)
def narrow_types(g: Graph, dtype: type) -> None:
    g.opset = 25
    is_float = np.dtype(dtype).name.startswith("float")
    for rows, columns in ((64, 16), (16, 3)):
        codes = (g.normal(rows, columns) if is_float else random_bytes(g, rows, columns)).astype(dtype)
        zeros = (random_bytes(g, rows // 16, columns) * (not is_float)).astype(dtype)
        blocks = g.uniform(0.1, 1, rows // 16, columns), zeros
        weights = g.DequantizeLinear(codes, *blocks, axis=0, block_size=16)
        g.expect(f"product{rows}", g.MatMul(given(g, 2, rows), weights))
        g.expect(f"cast{rows}", g.Cast(codes, to=FLOAT))
    scale = np.array(0.25, f32), np.array(0 if is_float else 1).astype(dtype)
    x = g.feed(f32([*np.arange(-24, 24) / 8, 112, 116, 117, -1e4, 15359, 16384, 1e9]))
    g.expect("rounded", g.DequantizeLinear(g.QuantizeLinear(x, *scale), *scale))
    g.expect("overflowed", g.DequantizeLinear(g.QuantizeLinear(x, *scale, saturate=int(not is_float)), *scale))


@cases(
    prompt={"new": 6, "past": 0, "lengths": [6, 6]},
    token={},
    later_prompt={"new": 3, "lengths": [8]},
    spare_room={"past": 12, "total": 6},
    packed={"packed": True},
    rotary={"do_rotary": 1},
    interleaved={"new": 6, "past": 0, "lengths": [6, 6], "do_rotary": 1, "rotary_interleaved": 1},
    window={"new": 6, "past": 0, "lengths": [6, 6], "local_window_size": 3},
    capped={"softcap": 1.5, "scale": 0.5},
    smooth={"smooth_softmax": 1},
    sinks={"sinks": True},
)
def group_query(
    g: Graph,
    new: int = 1,
    past: int = 5,
    lengths: tuple[int, ...] = (6, 4),
    total: int = 0,
    packed: bool = False,
    sinks: bool = False,
    **attributes: Any,
) -> None:
    batch, total = len(lengths), total or past + new
    qkv = [given(g, batch, new, 256), "", ""] if packed else [given(g, batch, new, width) for width in (128, 64, 64)]
    caches = [given(g, batch, 2, past, 32) for _ in range(2)]
    tables = [turn(g.normal(16, 8)) if "do_rotary" in attributes else "" for turn in (np.cos, np.sin)]
    extras = ["", g.normal(batch, 1, new, total), g.normal(4)] if sinks else []
    operands = *qkv, *caches, g.feed(i32(lengths) - 1), np.array(total, i32), *tables, *extras
    contrib(g, "GroupQueryAttention", "y k v", *operands, num_heads=4, kv_num_heads=2, **attributes)


@cases(plain={}, lengths={"mask": [5, 2]}, mask={"mask": [[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]]}, cached={"past": 3})
def multi_head(g: Graph, mask: list[Any] | None = None, past: int = 0) -> None:
    qkv, padding = [given(g, 2, 5, 32) for _ in range(3)], "" if mask is None else g.feed(i32(mask))
    caches = [given(g, 2, 4, past, 8) for _ in range(2 * bool(past))]
    extras = padding, g.normal(1, 4, 5, past + 5), *caches
    options = {"num_heads": 4, "unidirectional": int(past > 0)}
    contrib(g, "MultiHeadAttention", "y k v" if past else "y", *qkv, g.normal(96), *extras, **options)
    contrib(g, "MultiHeadAttention", "cross", qkv[0], given(g, 2, 4, 7, 8), given(g, 2, 4, 7, 8), num_heads=4)
    projection = g.normal(32, 96, std=0.2), g.normal(96), padding, given(g, 2, 2, 4, past, 8) if past else ""
    contrib(g, "Attention", "projected present" if past else "projected", qkv[0], *projection, **options)


@cases(halves={}, interleaved={"interleaved": 1}, part={"rotary_embedding_dim": 8, "num_heads": 2})
def rotary(g: Graph, **attributes: Any) -> None:
    tables = [turn(g.normal(12, attributes.get("rotary_embedding_dim", 16) // 2)) for turn in (np.cos, np.sin)]
    positions = g.feed(g.whole(0, 12, 2, 3, dtype=i64))
    contrib(g, "RotaryEmbedding", "each", given(g, 2, 3, 32), positions, *tables, **attributes)
    contrib(g, "RotaryEmbedding", "offset", given(g, 2, 2, 3, 16), g.feed(i64([4])), *tables, **attributes)


@cases(all={})
def norms_and_activations(g: Graph) -> None:
    x, skip, vectors = given(g, 2, 3, 16), given(g, 2, 3, 16), [g.normal(16) for _ in range(3)]
    g.expect("simplified", g.SimplifiedLayerNormalization(x, vectors[0], axis=-1, epsilon=1e-3, stash_type=1))
    contrib(g, "SkipLayerNormalization", "centred _ _ sum", x, skip, *vectors, epsilon=1e-3)
    contrib(g, "SkipSimplifiedLayerNormalization", "rms _ _ rms_sum", x, skip, *vectors[:2])
    ids, segments, mask = (g.feed(i32(it)) for it in ([[3, 1, 4]], [[0, 1, 1]], [[1, 1, 0]]))
    tables = g.normal(5, 16), g.normal(8, 16), g.normal(2, 16)
    contrib(g, "EmbedLayerNormalization", "embedded lengths embeddings", ids, segments, *tables, *vectors[:2], mask)
    for kind, bias in {"Gelu": 0, "QuickGelu": 0, "BiasGelu": 1, "FastGelu": 1}.items():
        contrib(g, kind, kind, x, *vectors[:bias])
    contrib(g, "FusedMatMul", "product", x, skip, transB=1, alpha=0.3)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}
QUANTISED = SWIGLU | {"normalize_routing_weights": 1, "weights_prepacked": 0}


@cases(
    relu={},
    gelu={"activation_type": "gelu"},
    silu={"activation_type": "silu", "normalize_routing_weights": 1},
    swiglu=SWIGLU | {"swiglu_limit": 1.0},
    int4=QUANTISED | {"expert_weight_bits": 4},
    int8=QUANTISED | {"expert_weight_bits": 8},
    int4_blocks=QUANTISED | {"expert_weight_bits": 4, "block_size": 16},
)
def experts(g: Graph, **attributes: Any) -> None:
    bits, block = attributes.get("expert_weight_bits"), attributes.get("block_size")

    def layer(outputs: int, inputs: int) -> list[Array]:
        if bits is None:
            return [g.normal(6, outputs, inputs, std=0.2), g.normal(6, outputs)]
        scales = g.uniform(0.2, 1, 6, outputs, *([inputs // block] if block else [])) / 2**bits
        return [random_bytes(g, 6, outputs, inputs * bits // 8), scales, g.normal(6, outputs)]

    layers = *layer(96 if "swiglu_fusion" in attributes else 48, 32), *layer(32, 48)
    contrib(g, "QMoE" if bits else "MoE", "y", given(g, 2, 5, 32), given(g, 10, 6), *layers, k=2, **attributes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    root = parser.parse_args().dir
    for name, build in CASES.items():
        export(build, root / name)
    print(f"wrote {len(CASES)} cases")


if __name__ == "__main__":
    main()
