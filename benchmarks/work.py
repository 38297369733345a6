"""One piece of work, written out for the rivals, and the timing of each side's process."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.models.plan import plan_model
from orchestrator.spec.loading import load_spec

ROOT = Path(__file__).parents[1]
RIVALS = ROOT / "benchmarks" / "rivals"
RIVALS_PYTHON_VARIABLE = "RIVALS_PYTHON"
# A plain ray.init() listens on every interface and probes cloud metadata addresses.
LOOPBACK_ONLY = ROOT / "tests" / "loopback-only"
# What every framework does by default, so that all sides do the same arithmetic.
PLAIN_RECIPE = {
    "data.test": False,
    "data.augment": [],
    "data.test_augment": [],
    "data.scaling": "standardize",
    "train.optimizer": {"name": "adam", "lr": 1e-3},
    "train.schedule": {"name": "constant"},
    "train.label_smoothing": 0,
    "train.weight_averaging": None,
    "train.early_stopping": None,
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    """Of the whole process."""
    peak_bytes: int
    output: dict


def write_work(folder, source, overrides):
    """Writes spec.json for us, and work.json and data.npz, with the same split, for the rivals."""
    spec, _ = load_spec(source, {**PLAIN_RECIPE, **overrides})
    dataset = load_dataset(spec.data)
    data = summarise(dataset)
    arrays = {}
    for name, split in (("train", dataset.train), ("val", dataset.validation)):
        arrays[f"x_{name}"] = split.pool.images[split.rows]
        arrays[f"y_{name}"] = split.pool.labels[split.rows]
    np.savez(folder / "data.npz", **arrays)
    work = {
        "layers": describe(plan_model(spec.model, data.shape, len(data.classes)).nodes),
        "backbone": spec.model.backbone,
        "classes": len(data.classes),
        "mean": data.mean,
        "std": data.std,
        "epochs": spec.train.epochs,
        "batch_size": spec.train.batch_size,
        "lr": spec.train.optimizer.lr,
        "rates": spec.tune and spec.tune.space["train.optimizer.lr"].values,
    }
    (folder / "work.json").write_text(json.dumps(work))
    (folder / "spec.json").write_text(json.dumps(spec.to_document()))


def describe(nodes):
    return [
        {
            **{
                key: getattr(node.layer, key)
                for key in type(node.layer).model_fields
                if key != "layers"
            },
            "input": node.input,
            "output": node.output,
            "branch": describe(node.branch),
            "shortcut": describe(node.shortcut),
        }
        for node in nodes
    ]


def ours(folder, *settings):
    options = [word for setting in settings for word in ("--set", setting)]
    with tempfile.TemporaryDirectory() as out:
        submit = ["-m", "orchestrator", "submit", folder / "spec.json", "--out", out, "--json"]
        return timed(sys.executable, *submit, *options)


def seconds_to_first_step(spec, out, setting):
    """The run then goes on to its end."""
    command = [sys.executable, "-m", "orchestrator", "submit", spec, "--out", out, "--set", setting]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not any(out.rglob("progress.json")):
            if process.poll() is not None:
                sys.exit(f"{command} ended before its first step")
            time.sleep(0.02)
        return time.perf_counter() - started


def rival(script, *arguments, folder):
    guard = [LOOPBACK_ONLY] if script.startswith(("ray", "tune")) else []
    python = os.environ.get(RIVALS_PYTHON_VARIABLE, ROOT / ".rivals" / "bin" / "python")
    return timed(*guard, python, RIVALS / f"{script}.py", folder, *arguments)


def timed(*command):
    """Runs a command whose last output is a JSON object that starts a line."""
    peaks, started = [0], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], **pipes) as process:
        threading.Thread(target=_watch_memory, args=(process, peaks), daemon=True).start()
        out, err = process.communicate()
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{command} failed:\n{err[-3000:]}")
    last = "{" + f"\n{out}".rpartition("\n{")[2]
    return Timing(seconds, max(peaks), json.JSONDecoder().raw_decode(last)[0])


def _watch_memory(process, peaks):
    with suppress(psutil.Error):
        while process.poll() is None:
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            with suppress(psutil.NoSuchProcess):
                peaks.append(sum(each.memory_info().rss for each in family))
            time.sleep(0.5)


def ratio(theirs, own):
    """The median, over the rounds, of how many times longer the rival took, with the range."""
    ratios = [rival / each for rival, each in zip(theirs, own, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
