"""Fine-tunes DistilBERT and generates with SmolLM2 through torch.compile, and compares both with eager PyTorch.

    python3 transformers_models.py [--device cuda] [--options JSON] [--tiny] [fine_tune] [generate]

The models are downloaded. With `--tiny` they are small ones of the same architectures, with random weights.
"""

import argparse
import copy
import json
from typing import Any

import torch
import transformers

STEPS = 20
ENCODER, DECODER = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}


def fine_tune(args: argparse.Namespace, compile_: Any) -> None:
    """Without dropout, whose random numbers are not eager PyTorch's."""
    kind = transformers.DistilBertForSequenceClassification
    if args.tiny:
        eager = kind(
            transformers.DistilBertConfig(vocab_size=2000, dim=32, hidden_dim=64, n_layers=1, n_heads=2, **NO_DROPOUT)
        )
    else:
        eager = kind.from_pretrained(args.encoder, **NO_DROPOUT)
    eager = eager.to(args.device).train()
    ids = torch.randint(1000, 2000, (4, args.batch, 16), device=args.device)
    mask = (torch.arange(16) < torch.linspace(16, 8, args.batch)[:, None]).long().to(args.device)
    losses: list[list[float]] = []
    for model in (compile_(copy.deepcopy(eager)), eager):
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3 if args.tiny else 2e-5)
        losses.append([])
        for step in range(STEPS):
            batch = ids[step % len(ids)]
            loss = model(input_ids=batch, attention_mask=mask, labels=batch[:, 1] % 2).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses[-1].append(loss.item())
    torch.testing.assert_close(losses[0], losses[1], rtol=1e-3, atol=1e-4)
    gap = max(abs(ours - theirs) for ours, theirs in zip(*losses, strict=True))
    print(
        f"fine_tune: the loss goes from {losses[0][0]:.4f} to {losses[0][-1]:.4f}, within {gap:.1e} of eager PyTorch's"
    )


def generate(args: argparse.Namespace, compile_: Any) -> None:
    if args.tiny:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=2, **sizes))
        ids = torch.randint(10, 2000, (1, 7))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.decoder, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(args.decoder)(
            "The old lighthouse", return_tensors="pt"
        ).input_ids
    model, ids = model.to(args.device).eval(), ids.to(args.device)
    forward = model.forward
    for cache in ("dynamic", "static"):
        fields = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
        tokens = []
        for route in (compile_(forward), forward):
            model.forward = route
            tokens.append(model.generate(ids, attention_mask=torch.ones_like(ids), **fields))
        torch.testing.assert_close(*tokens)
        print(f"generate: the same {tokens[0].shape[1] - ids.shape[1]} tokens with a {cache} cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=["fine_tune", "generate"])
    parser.add_argument("--device", default="cpu", help="where PyTorch's tensors are")
    parser.add_argument("--options", type=json.loads, default={}, help="torch.compile's options")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--encoder", default=ENCODER, help="a name or a folder")
    parser.add_argument("--decoder", default=DECODER, help="a name or a folder")
    args = parser.parse_args()
    options = {"fallback": False} | args.options
    for check in args.checks:
        torch.manual_seed(0)
        run = {"fine_tune": fine_tune, "generate": generate}[check]
        run(args, lambda function: torch.compile(function, backend="symfuse", options=options))


if __name__ == "__main__":
    main()
