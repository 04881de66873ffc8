"""Checks the examples `generate` and `lora` on SmolLM2 against PyTorch.

    python3 language_models.py FOLDER_OF_THE_EXAMPLES [--device cpu] [gguf] [lora]

`gguf` needs llama.cpp's `llama-quantize` on the path. conda-forge has it.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import peft
import torch
import transformers
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ["Q4_0", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K"]
QUESTION, TOKENS = "Na\u00efve question: what is 12 + 30?", 4
STEPS, ROWS, LENGTH, ACCUMULATED = 10, 2, 32, 2


def pretrained() -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)


def example(args: argparse.Namespace, name: str, *arguments: object) -> str:
    command = [args.examples / name, *arguments, "--device", args.device]
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def in_file(model: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter by its name in a GGUF file, with the order of its rows there. llama.cpp rotates neighbours."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    found = {}
    for name, parameter in model.named_parameters():
        order = torch.arange(len(parameter))
        if "q_proj" in name or "k_proj" in name:
            order = order.view(-1, 2, model.config.head_dim // 2).mT.flatten()
        found[str(names.get_name(name, try_suffixes=[".weight"]))] = parameter.data, order
    return found


def write_f16(path: Path, model: Any, tokenizer: Any) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[token in tokenizer.added_tokens_encoder] for token in tokens])
    writer.add_token_merges([" ".join(it) for it in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)

    for name, (weight, order) in in_file(model).items():
        writer.add_tensor(name, (weight[order].half() if weight.ndim == 2 else weight).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def check_gguf(args: argparse.Namespace, folder: Path) -> None:
    """Transformers gets each file's tensors as the `gguf` package dequantises them."""
    model, tokenizer = pretrained()
    whole, file, logits = folder / "f16.gguf", folder / "quantised.gguf", folder / "logits.safetensors"
    write_f16(whole, model, tokenizer)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    parameters = in_file(model)
    for scheme in SCHEMES:
        subprocess.run(["llama-quantize", whole, file, scheme], capture_output=True, check=True)
        tensors = gguf.GGUFReader(file).tensors
        for tensor in tensors:
            weight, order = parameters[tensor.name]
            weight[order] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        expected = model(**prompt).logits[0, -1]
        continued = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0, -TOKENS:]

        options = "--chat", "--ids", "--tokens", TOKENS, "--logits", logits
        ids = example(args, "generate", "--model", file, "--prompt", QUESTION, *options)
        error = (load_file(logits)["logits"] - expected).abs().max()
        print(f"{scheme}: {sorted({it.tensor_type.name for it in tensors})}, logits within {error:.1e}", flush=True)
        assert error < 1e-3 and list(map(int, ids.split())) == continued.tolist(), (ids, continued)


def check_lora(args: argparse.Namespace, folder: Path) -> None:
    """PEFT starts from the same adapters, and computes in f32."""
    text, saved = Path(__file__).parents[2] / "docs/models.md", folder / "adapters.safetensors"
    options = text, "--batch", ROWS, "--length", LENGTH
    example(args, "lora", *options, "--steps", 0, "--save", saved)
    ours = [float(it) for it in re.findall(r": (.*)", example(args, "lora", *options, "--steps", STEPS))]

    model, tokenizer = pretrained()
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    adapters, first = {name: it for name, it in model.named_parameters() if it.requires_grad}, load_file(saved)
    for name, adapter in adapters.items():
        adapter.data.copy_(first[name[name.index("layers.") :].replace(".default", "")])
    optimiser = torch.optim.AdamW(adapters.values(), lr=1e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, STEPS // 10, STEPS)
    tokens = torch.tensor(tokenizer.encode(text.read_text(encoding="utf-8")))
    held_out, *batches = tokens.unfold(0, ROWS * (LENGTH + 1), ROWS * (LENGTH + 1)).view(-1, ROWS, LENGTH + 1)
    theirs = [model(held_out, labels=held_out).loss.item()]
    for step in range(STEPS):
        loss = torch.stack([model(ids, labels=ids).loss for ids in batches[step * ACCUMULATED :][:ACCUMULATED]]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters.values(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        theirs.append(loss.item())
    theirs.append(model(held_out, labels=held_out).loss.item())
    print("\n".join(f"{our:.4f} {their:.4f}" for our, their in zip(ours, theirs, strict=True)))
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)


def main() -> None:
    checks = {"gguf": check_gguf, "lora": check_lora}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_intermixed_args()
    for name in args.checks:
        with tempfile.TemporaryDirectory() as folder:
            checks[name](args, Path(folder))


if __name__ == "__main__":
    main()
