"""Trains a ResNet-18 in an ordinary PyTorch loop through torch.compile, and compares it with two eager runs.

    python3 resnet_training.py [--device cuda] [--options JSON] [--steps N] [--batch N] [--side N] [--autocast]

Training amplifies rounding, so the yardstick is a second eager run whose first weights differ in their last bit. The images are
noisy copies of one random picture for each class.
"""

import argparse
import copy
import json
from dataclasses import dataclass

import torch
import transformers

CLASSES = 10
MOST_SPREADS = 2.0
"""Two distances between such runs are themselves random, and are about this much apart at most."""


@dataclass
class Run:
    losses: torch.Tensor
    """Of the last quarter of the steps."""
    statistics: torch.Tensor


def train(model: torch.nn.Module, layout: torch.memory_format, args: argparse.Namespace, is_compiled: bool) -> Run:
    model = copy.deepcopy(model).to(args.device, memory_format=layout)  # type: ignore[call-overload]
    options = {"fallback": False} | args.options
    forward = torch.compile(model, backend="symfuse", options=options) if is_compiled else model
    optimiser = torch.optim.SGD(model.parameters(), lr=5e-4, momentum=0.9, weight_decay=1e-4)
    draws = torch.Generator().manual_seed(1)
    pictures = torch.randn(CLASSES, 3, args.side, args.side, generator=draws)
    losses = []
    for _ in range(args.steps):
        labels = torch.randint(CLASSES, (args.batch,), generator=draws)
        images = pictures[labels] + torch.randn(args.batch, 3, args.side, args.side, generator=draws)
        with torch.autocast(args.device, torch.bfloat16, enabled=args.autocast):
            logits = forward(images.to(args.device, memory_format=layout)).logits
        loss = torch.nn.functional.cross_entropy(logits.float(), labels.to(args.device), label_smoothing=0.1)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    statistics = [buffer.flatten() for name, buffer in model.named_buffers() if "running" in name]
    return Run(torch.tensor(losses[-args.steps // 4 :]), torch.cat(statistics))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="where PyTorch's tensors are")
    parser.add_argument("--options", type=json.loads, default={}, help="torch.compile's options")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--side", type=int, default=32)
    parser.add_argument("--autocast", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    shape = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=CLASSES, **shape)).train()
    nudged = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in nudged.parameters():
            parameter.copy_(parameter.nextafter(torch.randn_like(parameter)))

    is_within = True
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.compiler.reset()
        ours = train(model, layout, args, is_compiled=True)
        eager, other = (train(it, layout, args, is_compiled=False) for it in (model, nudged))
        print(f"{layout}: the loss ends at {ours.losses.mean():.4f}, and eager PyTorch's at {eager.losses.mean():.4f}")
        for field in ("losses", "statistics"):
            truth = getattr(eager, field)
            gap, spread = (float((getattr(run, field) - truth).norm() / truth.norm()) for run in (ours, other))
            print(f"  the {field} are {gap:.1e} from eager PyTorch's, and those of its second run {spread:.1e}", flush=True)
            is_within &= gap <= MOST_SPREADS * spread
    raise SystemExit(0 if is_within else "the compiled model has left the spread of eager PyTorch")


if __name__ == "__main__":
    main()
