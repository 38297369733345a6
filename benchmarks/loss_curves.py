"""Prints the loss curves of some short runs, which a refactoring must leave exactly as they are.

Run it on one machine before and after the change, and compare the two outputs.
"""

import argparse
import json
import tempfile
from pathlib import Path

from orchestrator import submit

SPECS = Path(__file__).parents[1] / "specs"
SHORT = {"data.limit": 1500, "train.epochs": 2}
MODULE = """
from torch import nn

def net(classes):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(784, classes))
"""
RECIPE = {
    "data.augment": ["rotate", "mixup", "erase"],
    "data.test_augment": ["shift"],
    "train.optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 1e-4},
    "train.accumulate": 2,
    "train.clip_norm": 1,
    "train.weight_averaging": 0.9,
    "train.label_smoothing": 0.1,
    "train.class_weights": {"3": 2},
    "changes": [{"epoch": 2, "set": {"train.batch_size": 48}}],
}
BACKBONE = {"backbone": "timm/resnet18.a1_in1k", "input_size": 32, "freeze_epochs": 1}
SPACE = {"train.optimizer.lr": {"loguniform": [1e-4, 3e-2]}}


def experiments(scratch, with_ray):
    (module := scratch / "net.py").write_text(MODULE)
    yield "mlp", "mlp", {}
    yield "cnn in fp32", "cnn", {"train.precision": "fp32"}
    yield "batch norm", "cnn_batchnorm", {"train.batch_size": 64}
    yield "muon", "mnist_fast", {}
    yield "recipe", "cnn_small", RECIPE
    yield "module", "mlp", {"model": {"module": f"{module}:net"}}
    yield "backbone", "mlp", {"model": BACKBONE, "data.limit": 400, "data.test": False}
    if with_ray:
        yield "two workers", "cnn_small", {"resources.workers": 2}
        tune = {"trials": 4, "scheduler": {"name": "pbt", "interval": 1}, "space": SPACE}
        yield "pbt", "mlp", {"tune": tune, "train.epochs": 3}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true", help="Add two workers and a search.")
    with_ray = parser.parse_args().ray
    with tempfile.TemporaryDirectory() as scratch:
        for name, spec, overrides in experiments(Path(scratch), with_ray):
            result = submit(
                SPECS / f"{spec}.yaml", overrides=SHORT | overrides, storage=scratch
            ).result
            curve = [(each.train_loss, each.val_loss, each.lr) for each in result.history]
            print(name, json.dumps([*curve, result.test and result.test.loss]))
