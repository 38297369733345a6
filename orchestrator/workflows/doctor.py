"""Checks this machine's devices, drivers and Ray with short training runs, for `doctor`."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.devices.hardware import find_gpus, get_device, installed_gpus
from orchestrator.errors import RunError, explain
from orchestrator.runs.records.doctor import Check, Checkup
from orchestrator.runs.records.training import Epoch, History
from orchestrator.spec.loading import load_spec
from orchestrator.spec.train import Precision
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory
from orchestrator.workflows.attempts import package_versions
from orchestrator.workflows.train import TrainWorkflow

_CPU = torch.device("cpu")
# This network has no ReLU, max pool or dropout, so any hardware must give the same losses.
_COMPARED = {
    "data": {"source": "mnist", "limit": 600, "test": False, "augment": ["rotate", "mixup"]},
    "model": {
        "layers": [
            {"conv": {"filters": 8, "stride": 2, "activation": "tanh"}},
            {"avg_pool": {"size": 3, "stride": 2, "padding": "same"}},
            {"dense": "classes"},
        ]
    },
    "train": {"epochs": 2, "batch_size": 32, "optimizer": {"name": "sgd", "lr": 0.05}},
}
_CONV = {"conv": {"filters": 32, "batch_norm": True, "activation": "relu"}}
_TIMED = {
    "data": {"source": "mnist", "limit": 3000},
    "model": {
        "layers": [_CONV, "max_pool", _CONV, "max_pool", {"dropout": 0.2}, {"dense": "classes"}]
    },
    "train": {"epochs": 2, "optimizer": {"lr": 0.005}},
}
_ALL_REDUCE = """
import torch.cuda.nccl
torch.cuda.nccl.all_reduce([values := torch.ones(4, device="cuda")])
assert values.sum() == 4, "an all-reduce on one GPU changed its values"
"""
_NCCL_SECONDS = 20
_TOLERANCE = 1e-3
_LEAST_ACCURACY = 0.8
_REPORT_IT = "and if that does not help, report it with the output of doctor --json"
_DEVICE_FIXES = {
    "cpu": f"Reinstall PyTorch, {_REPORT_IT}. Meanwhile, try train.precision: fp32.",
    "cuda": f"Update the driver and PyTorch, {_REPORT_IT}. Meanwhile, set resources.device: cpu.",
}
_RAY_FIX = f"Make sure that /tmp and /dev/shm have room and that loopback is open, {_REPORT_IT}."
_NCCL_FIX = "Give a container more /dev/shm, or try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO tells more."


def examine(on_check: Callable[[Check], None]) -> Checkup:
    """Run every check, and pass each to `on_check` as soon as it is done."""
    started, checks = time.monotonic(), []
    for check in _checks():
        on_check(check)
        checks.append(check)
    versions = package_versions() | {"cuda": torch.version.cuda or "none"}
    if gpus := installed_gpus():
        versions["driver"] = gpus[0][1]
    if find_gpus().usable:
        versions["cudnn"] = str(torch.backends.cudnn.version())
        versions["kernels"] = " ".join(torch.cuda.get_arch_list())
    ok = not any(check.fix for check in checks)
    return Checkup(ok=ok, versions=versions, checks=checks, seconds=time.monotonic() - started)


def _checks() -> Iterator[Check]:
    count, problem = find_gpus()
    gpus = [torch.device("cuda", index) for index in range(count)]
    reference = cache(partial(_train, _COMPARED, _CPU, "fp32"))
    yield _tried("CPU", _DEVICE_FIXES["cpu"], partial(_speed, _CPU))
    if problem:
        cause, _, fix = problem.partition("; ")
        yield Check(name="GPU", found=cause, fix=f"{fix[0].upper()}{fix[1:]}.")
    elif not gpus:
        yield Check(name="GPU", found="there is no NVIDIA GPU, so training uses the CPU")
    for gpu in gpus:
        name, fix = f"GPU {gpu.index}", _DEVICE_FIXES["cuda"]
        with torch.cuda.device(gpu):
            yield _tried(name, fix, partial(_speed, gpu))
            yield _tried(f"{name} in fp32", fix, partial(_exactness, gpu, reference))
    if not find_spec("ray"):
        fix = "Install this package with its dependencies; searches and several workers need Ray."
        yield Check(name="Ray", found="it is not installed", fix=fix)
    elif count > 1:
        yield _tried("Ray and NCCL", _NCCL_FIX, partial(_workers, count, "gpu", reference))
    else:
        yield _tried("Ray and Gloo", _RAY_FIX, partial(_workers, 2, "cpu", reference))
    if count == 1:
        yield _tried("NCCL", _NCCL_FIX, _nccl_alone)


def _tried(name: str, fix: str, work: Callable[[], dict[str, Any]]) -> Check:
    try:
        return Check(name=name, **work())
    except Exception as error:  # Broken hardware fails in any way, and the other checks go on.
        return Check(name=name, found=explain(error).replace(str(Path.home()), "~"), fix=fix)


def _speed(torch_device: torch.device) -> dict[str, Any]:
    device = get_device(torch_device)
    history = _train(_TIMED, torch_device, precision := device.fastest_precision())
    last = history.epochs[-1]
    if (accuracy := last.val_accuracy or 0) < _LEAST_ACCURACY:
        raise RunError(f"{device.name()} learnt only {accuracy:.0%} of MNIST in {precision}")
    speed = (last.images or 0) / last.seconds
    graph = " as a CUDA graph," if torch_device.type == "cuda" else ""
    found = f"{device.name()} trains a small CNN in {precision},{graph} at {speed:,.0f} images/s"
    return {"found": found, "images_per_second": speed}


def _exactness(gpu: torch.device, reference: Callable[[], History]) -> dict[str, Any]:
    return {"found": _compared(_train(_COMPARED, gpu, "fp32").epochs, reference())}


def _workers(count: int, device: str, reference: Callable[[], History]) -> dict[str, Any]:
    settings = {"resources": {"workers": count, "device": device}, "train.precision": "fp32"}
    with tempfile.TemporaryDirectory() as parent:
        _, result = TrainWorkflow().submit(*load_spec(_COMPARED, settings), None, Path(parent))
    if result.status == "interrupted":
        raise KeyboardInterrupt
    if result.error:
        raise RunError(result.error)
    return {"found": f"with {count} workers, {_compared(result.history, reference())}"}


def _nccl_alone() -> dict[str, Any]:
    """Run an all-reduce on the only GPU, which is enough to reveal a broken NCCL library."""
    # NCCL opens a socket. It runs in a new process, whose environment keeps that on loopback.
    command, settings = [sys.executable, "-c", _ALL_REDUCE], {"NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=_NCCL_SECONDS
    )
    if done.returncode:
        raise RunError(done.stderr.strip().rpartition("\n")[2])
    return {"found": f"version {'.'.join(map(str, torch.cuda.nccl.version()))} does an all-reduce"}


def _train(document: dict[str, Any], device: torch.device, precision: Precision) -> History:
    spec, _ = load_spec(document)
    dataset, context = load_dataset(spec.data), DistributedContext(device)
    trainer = TrainerFactory(spec, dataset, summarise(dataset), context, precision).build()
    while not trainer.is_done:
        trainer.run_epoch()
    if reason := trainer.history.uncaptured:
        raise RunError(f"the CUDA graph cannot be used: {reason}")
    return trainer.history


def _compared(epochs: Sequence[Epoch], reference: History) -> str:
    for found, right in zip(epochs, reference.epochs, strict=True):
        for loss, expected in (
            (found.train_loss, right.train_loss),
            (found.val_loss, right.val_loss),
        ):
            if not math.isclose(loss, expected, rel_tol=_TOLERANCE):
                raise RunError(
                    f"a loss is {loss:.4f}, where one worker on the CPU has {expected:.4f}"
                )
    return "the losses equal those of one worker on the CPU"
