"""The compact cache against the raw one: bytes a picture, and ResNet-18's training speed.

The forms take turns at short epochs, so that a change in the machine's speed hits both alike.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from orchestrator import list_cache
from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.devices.hardware import fastest_precision
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.spec.loading import load_spec
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory


def trainer_for(form, arguments):
    source = {"source": "folder", "path": str(arguments.folder.resolve())}
    spec, _ = load_spec(
        {
            "data": {**source, "size": arguments.size, "cache": form, "augment": ["flip"]},
            "model": {"backbone": "resnet18", "pretrained": False, "input_size": arguments.size},
            "train": {"epochs": arguments.rounds + 1, "batch_size": 32},
        }
    )
    dataset = load_dataset(spec.data)
    (entry,) = (each for each in list_cache() if each.path == dataset.decoded.folder)
    each = entry.size / entry.images
    print(f"{form}: {each:,.0f} bytes a picture, or {each / 1000:.1f} GB for a million", flush=True)
    short, context = dataset.shortened(arguments.images), DistributedContext(torch.device("cpu"))
    return TrainerFactory(
        spec, short, summarise(dataset), context, fastest_precision(context.device)
    ).build()


def seconds_of_epoch(trainer):
    started = time.perf_counter()
    trainer.run_epoch()
    return time.perf_counter() - started


@keep_freed_memory()
def main(arguments):
    trainers = [trainer_for(form, arguments) for form in ("raw", "compact")]
    # The first round warms up.
    _, *rounds = (list(map(seconds_of_epoch, trainers)) for _ in range(arguments.rounds + 1))
    raw, compact = (arguments.images / median(each) for each in zip(*rounds, strict=True))
    print(f"ResNet-18: {raw:.1f} images/s raw, {compact:.1f} compact; ratio {compact / raw:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A folder of photos, with one for each class.")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--images", type=int, default=96, help="The images in an epoch.")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as os.environ["ORCHESTRATOR_CACHE"]:
        main(parser.parse_args())
