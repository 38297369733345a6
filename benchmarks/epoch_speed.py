"""Times a steady epoch of specs/cnn.yaml against the tutorial loop, in turns, on this machine.

Each side runs in a fresh process with the same network, batch and optimizer. An epoch includes
its validation, and the first epoch is left out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
SAME_RECIPE = [
    "train.optimizer.lr=1e-3",
    "train.schedule=constant",
    "train.label_smoothing=0",
    "data.test=false",
]


def history(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["history"]


def ours(epochs, precision):
    settings = [*SAME_RECIPE, f"train.epochs={epochs}", f"train.precision={precision}"]
    options = [word for setting in settings for word in ("--set", setting)]
    with tempfile.TemporaryDirectory() as out:
        spec = HERE.parent / "specs" / "cnn.yaml"
        return history("-m", "orchestrator", "submit", spec, "--out", out, "--json", *options)


def tutorial(epochs, loaders):
    return history(HERE / "tutorial_loop.py", "--epochs", epochs, "--loaders", loaders)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--loaders", type=int, default=0, help="The rival's DataLoader workers.")
    arguments = parser.parse_args()
    sides = {
        "tutorial loop": lambda: tutorial(arguments.epochs, arguments.loaders),
        "orchestrator": lambda: ours(arguments.epochs, "auto"),
        "orchestrator, fp32": lambda: ours(arguments.epochs, "fp32"),
    }
    rounds = [{name: run() for name, run in sides.items()} for _ in range(arguments.rounds)]
    seconds = {
        name: [median(epoch["seconds"] for epoch in each[name][1:]) for each in rounds]
        for name in sides
    }
    for name, own in seconds.items():
        ratios = [rival / each for rival, each in zip(seconds["tutorial loop"], own, strict=True)]
        accuracy = median(each[name][-1]["val_accuracy"] for each in rounds)
        print(
            f"{name:20} {median(own):7.3f} s  {median(ratios):5.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})  validation {accuracy:.2%}"
        )


if __name__ == "__main__":
    main()
