"""Reruns the published experiments and prints their test accuracy against ours, in Markdown."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import orchestrator
from orchestrator.spec.loading import load_spec

SPECS = Path(__file__).parents[1] / "specs"
# What to beat, in percent, and in how many epochs. Where none were published, 15 are allowed.
PUBLISHED = {
    "mlp": (98.10, 10),
    "mlp_sigmoid": (98.08, 10),
    "cnn": (99.10, 5),
    "cnn_basic": (98.7, 15),
    "cnn_batchnorm": (98.6, 15),
    "cnn_deep": (99.4, 15),
    "cnn_padded": (99.19, 15),
    "cnn_small": (98.5, 50),
    "cnn_small_fashion": (86.7, 50),
    "vgg16": (99.4, 5),
}
RECORDS = {"mnist_fast": (99.0, None), "mnist_best": (99.7, None), "fashion_best": (95.0, None)}


def run(name, seed, fashion_path):
    overrides = {"seed": seed}
    if fashion_path and load_spec(SPECS / f"{name}.yaml")[0].data.source == "fashion_mnist":
        overrides["data.path"] = fashion_path
    with tempfile.TemporaryDirectory() as out:
        return orchestrator.submit(SPECS / f"{name}.yaml", overrides=overrides, out=out).result


def row(name, results):
    target, allowed = (PUBLISHED | RECORDS)[name]
    scores = [100 * result.test.accuracy for result in results]
    seconds = fmean(sum(epoch.seconds for epoch in result.history) for result in results)
    cells = [
        f"`{name}`",
        f"{target:.2f}",
        f"{fmean(scores):.2f}" + ("" if round(fmean(scores), 6) >= target else " (a miss)"),
        f"{min(scores):.2f} to {max(scores):.2f}" if len(scores) > 1 else "",
        len(scores),
        f"{len(results[0].history)}" + (f" of {allowed}" if allowed else ""),
        f"{seconds:,.1f}",
        ", ".join(sorted({each.kind for result in results for each in result.diagnosis})),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Default: all ten. Also: {', '.join(RECORDS)}.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fashion-path", help="A folder with Fashion-MNIST, to save the download.")
    arguments = parser.parse_args()
    print("| Spec | To beat, % | Ours, % | Range | Seeds | Epochs | Seconds | Diagnosis |")
    print("|---" * 8 + "|")
    for name in arguments.names or PUBLISHED:
        results = [run(name, seed, arguments.fashion_path) for seed in range(arguments.seeds)]
        print(row(name, results), flush=True)


if __name__ == "__main__":
    main()
