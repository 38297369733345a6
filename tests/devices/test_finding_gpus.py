"""A GPU that cannot be used is explained, and `resources.device` is always honoured."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny

from orchestrator import InputError, load_run, submit
from orchestrator.devices.hardware import Gpus, best_device, find_gpus

WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CAPABILITIES = {"V100": (7, 0), "T4": (7, 5), "L4": (8, 9), "B300": (10, 3), "Next": (13, 0)}


@pytest.fixture
def seen_by_pytorch(monkeypatch):
    def install(*names, built_for=WHEEL):
        functions = {
            "is_available": lambda: bool(names),
            "device_count": lambda: len(names),
            "get_arch_list": lambda: built_for,
            "get_device_name": names.__getitem__,
            "get_device_capability": lambda index: CAPABILITIES[names[index]],
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)

    return install


@pytest.fixture
def nvidia_smi(seen_by_pytorch, monkeypatch, tmp_path):
    """Makes a machine on which only NVIDIA's tool sees a GPU."""

    def install(script, cuda="13.0"):
        seen_by_pytorch()
        Path("nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return install


@pytest.mark.parametrize(
    ("names", "built_for"),
    [
        (["T4", "L4", "B300"], WHEEL),
        (["V100"], ["sm_70", "sm_90a"]),
        (["Next"], [*WHEEL, "compute_120"]),
        (["T4"], []),
    ],
)
def test_gpus_with_kernels_or_ptx_are_used(seen_by_pytorch, names, built_for):
    seen_by_pytorch(*names, built_for=built_for)
    assert find_gpus() == Gpus(len(names))
    assert (best_device().type, best_device("cpu").type) == ("cuda", "cpu")


@pytest.mark.parametrize(
    ("names", "built_for", "problem"),
    [
        (["V100"], [*WHEEL, "compute_120"], "V100 (sm_70); install PyTorch's wheel for CUDA 12.6"),
        (["Next"], WHEEL, "Next (sm_130); install a later PyTorch"),
        (["L4", "V100"], WHEEL, "V100 (sm_70); hide it with CUDA_VISIBLE_DEVICES, or install"),
    ],
)
def test_a_gpu_without_kernels_is_named(seen_by_pytorch, names, built_for, problem):
    seen_by_pytorch(*names, built_for=built_for)
    assert problem in find_gpus().problem
    assert best_device().type == "cpu"


@pytest.mark.parametrize(
    ("driver", "cuda", "ending"),
    [
        ("550.54.15", "13.0", "wheel for CUDA 12.6, as pytorch.org describes"),
        ("470.82", "13.0", "CUDA 13.0 needs 580 or later; update it"),
        ("470.82", "12.6", "CUDA 12.6 needs 525 or later; update it"),
        ("580.65", None, "built without CUDA; install its usual wheel to use Tesla T4"),
        ("580.65", "13.0", "restart the machine if its driver was just updated"),
    ],
)
def test_a_gpu_that_pytorch_cannot_see_is_explained(nvidia_smi, driver, cuda, ending):
    nvidia_smi(f"echo 'Tesla T4, {driver}'", cuda)
    usable, problem = find_gpus()
    assert usable == 0
    assert "Tesla T4" in problem
    assert problem.endswith(ending)


@pytest.mark.parametrize("visible", ["", "-1"])
def test_a_gpu_that_the_user_has_hidden_is_no_problem(nvidia_smi, monkeypatch, visible):
    nvidia_smi("echo 'Tesla T4, 470.82'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert find_gpus() == Gpus(0)


def test_a_tool_that_finds_no_gpu_is_no_problem(nvidia_smi):
    nvidia_smi("echo 'No devices were found'; exit 6")
    assert find_gpus() == Gpus(0)


def test_auto_says_why_it_uses_the_cpu_and_gpu_is_refused(nvidia_smi):
    nvidia_smi("echo 'Tesla T4, 550.54'")
    with pytest.raises(InputError, match="asks for a GPU, but the driver of Tesla T4 is 550"):
        submit(tiny({"resources.device": "gpu"}))
    for device in ("auto", "cpu"):
        submit(
            tiny({"resources.device": device, "train.epochs": 1}), progress=(out := io.StringIO())
        )
        is_told = "runs on the CPU, because the driver" in " ".join(out.getvalue().split())
        assert is_told == (device == "auto")


def test_a_run_for_the_cpu_never_looks_for_a_gpu(monkeypatch):
    monkeypatch.setattr("orchestrator.devices.hardware.find_gpus", lambda: pytest.fail("it looked"))
    run = load_run(submit(tiny({"data.test": True, "train.epochs": 1})).path)
    assert len(run.predict(np.zeros((28, 28), np.uint8))) == 1
    assert run.evaluate() == run.result.test
    assert run.report().exists()
