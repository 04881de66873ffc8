"""Turns one run of the benchmark into the table and the chart of docs/performance.md.

    python3 report.py RESULTS.jsonl CHART.svg --card H100

RESULTS holds the lines that `bench` and `measure.py` printed. The table goes to standard output.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib import pyplot

Row = dict[str, Any]
PEERS = {"eager": "PyTorch", "compile": "torch.compile", "autotune": "max-autotune", "jax": "JAX"}

# What a copy moves on each card, in MB a µs.
BANDWIDTHS = {"H100": 3.03, "H200": 4.3}
# The unavoidable traffic of the workloads that it bounds, in MB.
TRAFFIC = {
    "bias_gelu_residual": 805, "softmax_long": 1074, "add_rmsnorm": 1074, "layernorm_grad": 805,
    "cross_entropy_grad": 1647, "adamw": 3484, "rope_transpose": 537, "embedding_grad": 961, "heat2d": 537,
    "trilinear": 336, "llama_decode": 2506,
}  # fmt: skip
# The arithmetic of those that it bounds, in µs at 798 TFLOP/s in bf16 or 67 in f32, which both cards do.
ARITHMETIC = {
    "nbody": 417, "kmeans_step": 128, "gp_predict": 1370, "swiglu_mlp": 1808, "attention": 689,
    "attention_softcap": 151, "bert_batch64": 1790, "resnet50": 330, "gpt2_train": 8300,
}  # fmt: skip


def pairs(rows: list[Row]) -> list[tuple[Row, Row]]:
    """Each of our results that is right, with that of the quickest peer."""
    found = []
    for ours in (row for row in rows if row["peer"] == "symfuse" and row.get("right")):
        peers = [row for row in rows if row["workload"] == ours["workload"] and row["peer"] in PEERS and "us" in row]
        found.append((ours, min(peers, key=lambda row: row["us"])))
    return found


def table(results: list[tuple[Row, Row]], card: str) -> str:
    floors = {name: megabytes / BANDWIDTHS[card] for name, megabytes in TRAFFIC.items()} | ARITHMETIC
    lines = [
        "| Workload | Best peer | Its µs | Our µs | Ratio | Share of floor | Its MiB | Our MiB | Its first call, s | Ours |",
        "| --- | --- |" + " --: |" * 8,
    ]
    for ours, peer in results:
        name = ours["workload"]
        share = f"{floors[name] / ours['us']:.0%}" if name in floors else ""
        cells = [f"`{name}`", PEERS[peer["peer"]], f"{peer['us']:.0f}", f"{ours['us']:.0f}"]
        cells += [f"{peer['us'] / ours['us']:.2f}", share, str(peer["extra_mib"]), str(ours["extra_mib"])]
        lines.append(f"| {' | '.join(cells)} | {peer['first_call_s']:.1f} | {ours['first_call_s']:.2f} |")
    mean = statistics.geometric_mean(peer["us"] / ours["us"] for ours, peer in results)
    return "\n".join(lines) + f"\n\nThe geometric mean of the {len(results)} ratios is {mean:.2f}."


def chart(results: list[tuple[Row, Row]], card: str, path: Path) -> None:
    ratios = sorted((peer["us"] / ours["us"], ours["workload"]) for ours, peer in results)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 0.25 * len(ratios) + 0.8), layout="constrained")
    colours = ["#2a7f62" if ratio >= 1 else "#b5503c" for ratio, _ in ratios]
    bars = axes.barh([name for _, name in ratios], [ratio for ratio, _ in ratios], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel(f"the best peer's time over symfuse's, on an {card} (more is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--card", choices=BANDWIDTHS, required=True)
    args = parser.parse_args()
    results = pairs([json.loads(line) for line in args.results.read_text().splitlines()])
    print(table(results, args.card))
    chart(results, args.card, args.chart)


if __name__ == "__main__":
    main()
