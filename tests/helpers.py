"""Small specs, data files and processes that several test modules need."""

import gzip
import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.records.training import Epoch
from orchestrator.spec.data import DataSpec
from orchestrator.spec.loading import load_spec
from orchestrator.spec.paths import assign
from orchestrator.spec.yaml_text import write_yaml
from orchestrator.training.callbacks import Callback
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "orchestrator"]

TINY = {
    "data": {"source": "mnist", "limit": 600, "test": False},
    "model": {
        "layers": [
            {"conv": {"filters": 4, "stride": 2, "activation": "relu"}},
            {"max_pool": 2},
            {"dense": "classes"},
        ]
    },
    "train": {"epochs": 2, "batch_size": 32, "optimizer": {"lr": 0.01}},
    "resources": {"device": "cpu"},
}
NOISY_LAYERS = [
    {"conv": {"filters": 4, "stride": 2, "batch_norm": True, "activation": "relu"}},
    {"dropout": 0.2},
    {"dense": {"units": 16, "batch_norm": True, "activation": "relu"}},
    {"dense": "classes"},
]


def tiny(changes=None):
    """A spec that trains in a blink, with some dotted paths changed."""
    document = deepcopy(TINY)
    for path, value in (changes or {}).items():
        assign(document, path, value)
    return document


def tiny_file(changes=None, path="tiny.yaml"):
    Path(path).write_text(write_yaml(tiny(changes)))
    return str(path)


def hooks(**functions):
    """Return a callback with these functions as its hooks."""
    callback = Callback()
    vars(callback).update(functions)
    return callback


class SpecTrainer:
    """Stands for a spec's current trainer, which the factory replaces when the settings change."""

    def __init__(self, factory, start):
        self.factory, self.trainer = factory, factory.build(start)

    def __getattr__(self, name):
        return getattr(self.trainer, name)

    def run_epoch(self, *callbacks):
        self.trainer = self.factory.for_next_epoch(self.trainer)
        self.trainer.run_epoch(*callbacks)

    @property
    def scaler(self):
        return self.factory.scaler


def make_trainer(changes=None, device="cpu", precision="fp32", start=None):
    spec, _ = load_spec(tiny(changes))
    dataset, context = load_dataset(spec.data, spec.task), DistributedContext(torch.device(device))
    return SpecTrainer(TrainerFactory(spec, dataset, summarise(dataset), context, precision), start)


def trained(changes=None, **options):
    trainer = make_trainer(changes, **options)
    while not trainer.is_done:
        trainer.run_epoch()
    return trainer


def stored_validation(folder):
    validation = load_dataset(folder.spec.data).validation
    return Predictor(folder, torch.device("cpu")).evaluate(validation)


def checkpoint_tensors(run):
    return load_file(Path(run) / "checkpoint.safetensors")


def epoch_values(accuracy):
    """The fields of a made-up epoch, of which only the validation accuracy means anything."""
    required = (name for name, field in Epoch.model_fields.items() if field.is_required())
    return dict.fromkeys(required, 1) | {"val_accuracy": accuracy}


def untimed(history):
    return [epoch.model_dump(exclude={"seconds"}) for epoch in history]


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    content = header + array.astype(np.uint8).tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_idx_set(folder, suffix="", stems=("train", "t10k"), labels=range(10), seed=0):
    """Writes 40 random 12x14 images for each split, and returns them with their labels."""
    images = np.random.default_rng(seed).integers(0, 256, (40, 12, 14))
    labels = np.resize(list(labels), 40)
    for stem in stems:
        write_idx(folder / f"{stem}-images-idx3-ubyte{suffix}", images)
        write_idx(folder / f"{stem}-labels-idx1-ubyte{suffix}", labels)
    return images, labels


def digits(count, classes=10):
    """Images (image, height, width) and labels from MNIST's test set, the classes in turn."""
    test = load_dataset(DataSpec(source="mnist")).test
    labels = test.pool.labels[test.rows]
    by_class = [test.rows[labels == each][: count // classes] for each in range(classes)]
    rows = np.stack(by_class, axis=1).ravel()
    return np.array(test.pool.images[rows, ..., 0]), test.pool.labels[rows]


def write_pictures(folder, count, names="0123456789", first=0):
    """A folder for each class. Returns the files."""
    images, labels = digits(first + count, len(names))
    files = [folder / names[label] / f"{index}.png" for index, label in enumerate(labels)]
    for file, image in zip(files[first:], images[first:], strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    return files[first:]


def cli(*arguments, **options):
    command = [*CLI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


@contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job ignores Ctrl-C, and would pass that on.
    hear_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*CLI, *map(str, arguments)], preexec_fn=hear_interrupts, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ray_processes(command, title):
    """Those that a running command has started, and whose titles begin so."""
    found = []
    for child in psutil.Process(command.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if " ".join(child.cmdline()).startswith(f"ray::{title}") else []
    return found


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def saved_epochs(run):
    file = Path(run) / "history.json"
    return len(json.loads(file.read_text())["epochs"]) if file.exists() else 0


def supply_random_weights(hub_cache, name):
    """Puts a file where the Hub's cache would have a timm network's weights."""
    import timm

    repository = hub_cache / f"models--timm--{name}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit := "0" * 40)
    (repository / "snapshots" / commit).mkdir(parents=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = timm.create_model(name)
        with torch.no_grad():
            for _ in range(30):  # Batch norm needs statistics, or the signal would fade.
                network(torch.randn(4, 3, 1, 1) + torch.randn(4, 3, 64, 64) / 4)
    save_file(network.state_dict(), repository / "snapshots" / commit / "model.safetensors")
