"""Reported scores are in fp32, whatever the training's precision and the user's own settings."""

import json
import random
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import stored_validation, tiny, tiny_file
from painted import spec_for, tagged_pictures, write_table

from orchestrator import load_run, submit
from orchestrator.devices.cpu import CpuDevice
from orchestrator.devices.cuda import CudaDevice
from orchestrator.runs.folder import RunFolder

# It runs in a process of its own, as PyTorch's first settings cannot be put back.
SCRIPT = """
import json, torch, orchestrator
from torch import backends
from orchestrator.devices.hardware import get_device

cudnn, mkldnn = backends.cudnn, backends.mkldnn
PARTS = {"cuda": [backends.cuda.matmul, cudnn.conv, cudnn.rnn], "cpu": [mkldnn.matmul, mkldnn.conv]}

def settings():
    found, general = [cudnn.benchmark, cudnn.deterministic], backends.fp32_precision
    for backends.fp32_precision in ("ieee", "tf32", general):  # It shows which parts follow it.
        found += [each.fp32_precision for each in (cudnn, *PARTS["cuda"], *PARTS["cpu"])]
    return found

def observe():
    before, inside = settings(), set()
    for device, parts in PARTS.items():
        with get_device(torch.device(device)).exact_kernels(autotune=True):
            inside |= {each.fp32_precision for each in parts}
    with get_device(torch.device("cuda")).exact_kernels(autotune=True):
        flags = [cudnn.benchmark, cudnn.deterministic]
    loss = orchestrator.submit("tiny.yaml").result.validation.loss
    return {"inside": list(inside), "flags": flags, "loss": loss, "is_kept": settings() == before}

seen = {"default": observe()}
backends.fp32_precision = "tf32"
seen["tf32"] = observe()
backends.fp32_precision = "none"
for level in ("high", "medium"):
    torch.set_float32_matmul_precision(level)
    seen[level] = observe()
    assert torch.get_float32_matmul_precision() == level and cudnn.allow_tf32
cudnn.deterministic = True
seen["deterministic"] = observe()
print(json.dumps(seen))
"""


def test_a_users_settings_neither_change_a_score_nor_are_changed():
    tiny_file({"train.precision": "fp32", "train.epochs": 1})
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    seen = json.loads(output.splitlines()[-1])
    usual = {"inside": ["ieee"], "loss": seen["default"]["loss"], "is_kept": True}
    for name, each in seen.items():
        is_deterministic = name == "deterministic"
        assert each == {**usual, "flags": [not is_deterministic, is_deterministic]}, name


def test_a_gpu_seeds_the_cpus_generators_too_and_puts_them_back(monkeypatch):
    seeds, fork_rng = [], torch.random.fork_rng
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: fork_rng([]))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "manual_seed", seeds.append)

    def draws(seed):
        with CudaDevice(torch.device("cuda")).seeded(seed):
            return np.array([torch.rand(()).item(), np.random.rand(), random.random()])

    before = torch.get_rng_state()
    assert (draws(1) == draws(1)).all()
    assert (draws(1) != draws(2)).all()
    assert seeds == [1, 1, 1, 2]
    assert torch.get_rng_state().equal(before)


@pytest.fixture
def mixed_validation(monkeypatch):
    """Makes the CPU train and validate in bf16, as a GPU does."""
    monkeypatch.setattr(CpuDevice, "validates_in_mixed_precision", True)
    monkeypatch.setattr(CpuDevice, "fastest_precision", lambda self: "bf16")


def test_the_final_validation_score_is_the_stored_models(mixed_validation):
    run = submit(tiny({"train.precision": "bf16"}))
    result, exact = run.result, stored_validation(RunFolder(run.path))
    assert result.validation == load_run(run.path).result.validation == exact
    quick = result.history[result.best_epoch - 1].val_loss
    assert quick != exact.loss
    assert quick == pytest.approx(exact.loss, rel=0.02)


def test_the_thresholds_of_tags_are_chosen_in_fp32(mixed_validation):
    write_table("tags.csv", "file,tags", [(k, ";".join(v)) for k, v in tagged_pictures().items()])
    # So little training leaves 0.5 a poor threshold.
    changes = {"train.precision": "bf16", "train.epochs": 1, "train.optimizer.lr": 1e-4}
    run = submit(spec_for("tags.csv", validation=0.3), overrides=changes)
    folder = RunFolder(run.path)
    quick = json.loads((run.path / "history.json").read_text())["validation"]["per_output"]
    thresholds = run.result.validation.thresholds
    assert thresholds == json.loads(folder.card_file.read_text())["thresholds"]
    assert thresholds != quick["threshold"]
    assert run.result.validation == stored_validation(folder)
