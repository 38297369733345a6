"""Times us and the rivals in turn on the same networks, splits, batches, optimizer and evaluation.

Each side runs in a fresh process. A steady epoch is any but the first, with its validation.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from work import ROOT, ours, ratio, rival, timed, write_work

API = """
import sys, orchestrator
print(orchestrator.submit(sys.argv[1], out=sys.argv[2]).result.model_dump_json())
"""
# A long run would use the fused kernels, for which these runs are too short.
AS_IN_A_LONG_RUN = f"""
from orchestrator.models import fusion
fusion._LEAST_VALUES_PER_THREAD = 0
{API}"""
IN_COLOUR = {"data.source": "mnist", "data.channels": 3}
RELU = {"activation": "relu"}
# Beside the specs. MNIST's pictures stand in for colour data, which must be downloaded.
NETWORKS = {
    "resnet20": ("resnet20", {**IN_COLOUR, "data.size": 32, "data.limit": 6000}),
    "vgg16": ("vgg16", {"data.limit": 1500, "train.optimizer.lr": 1e-4}),
    "mobilenet_v2": ("cnn", {
        **IN_COLOUR, "data.size": 224, "data.limit": 180, "train.batch_size": 32,
        "model": {"backbone": "mobilenet_v2", "pretrained": False},
    }),
    "resnet50": ("cnn", {
        **IN_COLOUR, "data.size": 224, "data.limit": 300, "train.batch_size": 128,
        "model": {"backbone": "resnet50", "pretrained": False},
    }),
    "lenet": ("cnn", {"model.layers": [
        {"conv": {"filters": 6, "kernel": 5, "padding": "same", "activation": "tanh"}}, "avg_pool",
        {"conv": {"filters": 16, "kernel": 5, "activation": "tanh"}}, "avg_pool",
        {"dense": {"units": 120, **RELU}}, {"dense": {"units": 84, **RELU}}, {"dense": "classes"},
    ]}),
    "strided": ("cnn", {"model.layers": [
        *({"conv": {"filters": n, "stride": 2, "padding": "same", **RELU}} for n in (32, 64, 128)),
        "global_pool", {"dense": "classes"},
    ]}),
    # Nothing was tuned on the networks from here on.
    "overlapping": ("cnn", {**IN_COLOUR, "data.size": 48, "data.limit": 6000, "model.layers": [
        {"conv": {"filters": 48, "kernel": 5, **RELU}}, {"max_pool": {"size": 3, "stride": 2}},
        {"conv": {"filters": 96, **RELU}}, {"max_pool": {"size": 3, "stride": 2}},
        {"dense": {"units": 256, **RELU}}, {"dropout": 0.3}, {"dense": "classes"},
    ]}),
    "deep_dense": ("cnn", {"train.batch_size": 256, "model.layers": [
        *[{"dense": {"units": 512, "batch_norm": True}}, "gelu", {"dropout": 0.1}] * 4,
        {"dense": "classes"},
    ]}),
}  # fmt: skip
ON_ANY_DEVICE = [name for name in NETWORKS if name != "resnet50"]
REFERENCES = [
    "mlp",
    "mlp_sigmoid",
    "cnn",
    "cnn_basic",
    "cnn_batchnorm",
    "cnn_deep",
    "cnn_padded",
    "cnn_small",
]


def from_python(folder, program=API):
    with tempfile.TemporaryDirectory() as out:
        return timed(sys.executable, "-c", program, folder / "spec.json", out)


SIDES = {
    "ours": ours,
    "ours-api": from_python,
    "ours-long": partial(from_python, program=AS_IN_A_LONG_RUN),
    "ours-fp32": lambda folder: ours(folder, "train.precision=fp32"),
    "ours-2": lambda folder: ours(folder, "resources.workers=2"),
    "keras-tf": partial(rival, "keras_fit", "tensorflow", "float32"),
    "keras-jax": partial(rival, "keras_fit", "jax", "float32"),
    "keras-tf-bf16": partial(rival, "keras_fit", "tensorflow", "mixed_bfloat16"),
    "lightning": partial(rival, "lightning_fit"),
    "torch": partial(rival, "torch_loop", 0),
    "torch-4-loaders": partial(rival, "torch_loop", 4),
    "torch-12-loaders": partial(rival, "torch_loop", 12),
    "expert": partial(rival, "expert_loop", "eager"),
    "expert-compiled": partial(rival, "expert_loop", "compiled"),
    "ray-train": partial(rival, "ray_train", 1),
    "ray-train-2": partial(rival, "ray_train", 2),
}
ON_A_GPU = [
    "ours",
    "ours-api",
    "torch",
    "torch-4-loaders",
    "torch-12-loaders",
    "expert",
    "expert-compiled",
]
ON_A_CPU = [
    "ours",
    *(name for name in SIDES if name.startswith(("ours-", "keras", "light", "ray"))),
    "torch",
]


def compare(network, sides, rounds, images, epochs):
    spec, changes = NETWORKS.get(network, (network, {}))
    if torch.cuda.is_available():
        changes = {**changes, "data.limit": 20 * changes.get("data.limit", 3000)}
    overrides = {
        "train.epochs": epochs,
        "data.limit": min(images, changes.get("data.limit", images)),
    }
    with tempfile.TemporaryDirectory() as name:
        write_work(folder := Path(name), ROOT / "specs" / f"{spec}.yaml", {**changes, **overrides})
        results = [{side: SIDES[side](folder=folder) for side in sides} for _ in range(rounds)]
    whole = {side: [each[side].seconds for each in results] for side in sides}
    histories = {side: [each[side].output["history"] for each in results] for side in sides}
    steady = {
        side: [median(e["seconds"] for e in h[1:]) for h in histories[side]] for side in sides
    }
    print(f"{network}, against {sides[0]}")
    for side in sides:
        print(
            f"  {side:16} epoch {median(steady[side]):7.2f} s "
            f"{ratio(steady[side], steady[sides[0]])}"
            f"  process {median(whole[side]):6.1f} s {ratio(whole[side], whole[sides[0]])}"
            f"  {max(each[side].peak_bytes for each in results) / 1e6:6,.0f} MB"
            f"  validation {median(h[-1]['val_accuracy'] for h in histories[side]):.2%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=[*REFERENCES, *ON_ANY_DEVICE])
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=SIDES,
        default=ON_A_GPU if torch.cuda.is_available() else ON_A_CPU,
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--images", type=int, default=60_000, help="The most training images.")
    arguments = parser.parse_args()
    for each in arguments.networks:
        compare(each, arguments.sides, arguments.rounds, arguments.images, arguments.epochs)
