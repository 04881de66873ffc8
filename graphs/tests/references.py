"""Writes references.json: what Transformers and the `gguf` package make of seeded tensors.

    python3 references.py > references.json

No weights are stored. The tests compute the same ones, from each tensor's name.
"""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers

TEXT = [3, 28, 17, 0, 17, 9, 30, 5, 12, 21]
SIZES = {"vocab_size": 31, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"rope_scaling": {"rope_type": "llama3", "rope_theta": 50.0} | LLAMA3, "attention_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16, "mlp_only_layers": [0]},
    "qwen3": {"tie_word_embeddings": True, "rope_theta": 500.0},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "gemma": {"hidden_act": "gelu"},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        "sliding_window": 4,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 9,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


def noise(name: str, count: int) -> np.ndarray:
    """Whole numbers below 251."""
    places = np.arange(count, dtype=np.int64) + zlib.adler32(name.encode()) % 65521
    return places * places % 65521 % 251


def decoder(family: str, own: dict[str, Any]) -> dict[str, Any]:
    config = {"model_type": family, "rms_norm_eps": 1e-5} | SIZES | HEADS | {"hidden_act": "silu"} | own
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        read = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(read).save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())

        file = folder / "model.safetensors"
        shapes = {name: list(tensor.shape) for name, tensor in safetensors.torch.load_file(file).items()}
        seeded = {name: noise(name, int(np.prod(shape))).reshape(shape) / 256 - 0.5 for name, shape in shapes.items()}
        safetensors.torch.save_file({name: torch.tensor(it).float() for name, it in seeded.items()}, file)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    logits = model(torch.tensor([TEXT])).logits[0, :, :6]
    rows = [[round(logit, 5) for logit in row] for row in logits.tolist()]
    return {"configs": [config, saved], "shapes": shapes, "text": TEXT, "logits": rows}


def blocks(name: str) -> dict[str, Any]:
    """256 elements. No byte that could hold the exponent of a scale makes it infinite."""
    kind = gguf.GGMLQuantizationType[name]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    data = noise(name, 256 // elements * size).astype(np.uint8)
    data[1::2][(data[1::2] & 0x7C) == 0x7C] &= 0xBF
    return {"kind": kind.value, "bytes": data.tobytes().hex(), "values": gguf.dequantize(data, kind).tolist()}


if __name__ == "__main__":
    cases = [{"family": family} | decoder(family, own) for family, own in FAMILIES.items()]
    lines = [",\n".join(json.dumps(it, separators=(",", ":")) for it in part) for part in (cases, map(blocks, BLOCKS))]
    print(f'{{"decoders": [\n{lines[0]}\n], "blocks": [\n{lines[1]}\n]}}')
