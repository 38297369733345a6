"""Runs every benchmark that docs/performance.md reports, one after another. It takes about an hour.

The two folders of photos each have train/ and test/, with a folder for each class.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from work import ROOT

from orchestrator.spec.loading import load_spec

CONVOLUTIONAL = "cnn cnn_basic cnn_batchnorm cnn_deep cnn_padded cnn_small"
KERAS = "keras-tf keras-tf-bf16"
SHORT = "--rounds 1 --epochs 3 --images 12000"
LIGHT_SPECS = " ".join(
    each.stem
    for each in sorted(ROOT.glob("specs/*.yaml"))
    if load_spec(each)[0].published and not each.stem.startswith("vgg16")
)
# Each section's scripts, with their arguments.
SECTIONS = {
    "photos": ["photos {flowers} --times 30", "photos {cells} --times 30"],
    "fastai": ["photos {flowers} --fastai 1 --rival-backbone resnet18.a1_in1k --seeds 1"],
    "autogluon": ["photos {flowers} --autogluon 180 --python {autogluon} --seeds 1"],
    "training": [
        f"training_speed {CONVOLUTIONAL} {SHORT} --sides ours ours-long {KERAS} torch",
        f"training_speed lenet strided mlp {SHORT} --sides ours {KERAS} keras-jax",
        f"training_speed vgg16 mobilenet_v2 {SHORT} --epochs 2 --images 700 --sides ours torch",
        "limits",
    ],
    "searches": ["search_speed --rounds 1 --images 15000", "search_scale 100", "sweep_speed"],
    "files": ["own_pictures --fashion-path {mnist_files}"],
    "commands": [
        "commands {flowers} {flowers}/test --out {scratch}",
        "serving {scratch}/run {flowers}/test",
    ],
    "accuracy": [
        f"published {LIGHT_SPECS} --seeds 1 --data {{mnist_files}}",
        "published mnist_fast --seeds 3",
        "initialisation",
    ],
    "data": [
        "data_scale",
        "compact_cache {flowers}",
        "copies {flowers}",
        "audit_quality {flowers}",
    ],
    "kernels": ["fused_kernels --data {mnist_files}"],
    "layers": ["cpu_layers", "diagnosis_cost"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, meaning in {
        "flowers": "The flower photos.",
        "cells": "The solar cells.",
        "mnist_files": "A folder with MNIST and Fashion-MNIST, in torchvision's layout.",
        "autogluon": "The Python of an environment that has autogluon.multimodal.",
    }.items():
        parser.add_argument(name, type=lambda text: Path(text).absolute(), help=meaning)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    arguments, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for line in (line for section in arguments.only for line in SECTIONS[section]):
            script, *words = (x.format(scratch=scratch, **vars(arguments)) for x in line.split())
            print(f"\n== {line} ({time.strftime('%X')})", flush=True)
            command = [sys.executable, ROOT / "benchmarks" / f"{script}.py", *words]
            if subprocess.run(command, cwd=scratch).returncode:
                failed.append(script)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
