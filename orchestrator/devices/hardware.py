"""Finds the GPUs that can be used, and the `Device` for a `torch.device`.

A new kind of device is registered here.
"""

import os
import re
import subprocess
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch

from orchestrator.devices.base import Device
from orchestrator.devices.cpu import CpuDevice
from orchestrator.devices.cuda import CudaDevice
from orchestrator.spec.train import Precision

_DEVICES: dict[str, type[Device]] = {"cpu": CpuDevice, "cuda": CudaDevice}
_LEAST_DRIVER = {"12": 525, "13": 580}
_OLDER_WHEEL = "install PyTorch's wheel for CUDA 12.6, as pytorch.org describes"
_NVIDIA_SMI_SECONDS = 10


class Gpus(NamedTuple):
    """How many GPUs can be used or, if the machine has some that cannot, why not and the fix."""

    usable: int
    problem: str | None = None


def get_device(device: torch.device, precision: Precision = "fp32") -> Device:
    """Return the `Device` that trains on `device` in this precision."""
    return _DEVICES[device.type](device, precision)


def best_device(wanted: str = "auto") -> torch.device:
    """Return a GPU if there is a usable one and `resources.device` allows it, or else the CPU."""
    return torch.device("cuda" if wanted != "cpu" and find_gpus().usable else "cpu")


def fastest_precision(device: torch.device) -> Precision:
    """Return the precision that `train.precision: auto` stands for on this device."""
    return get_device(device).fastest_precision()


def find_gpus() -> Gpus:
    """Check that the driver suits the installed PyTorch, and that this has code for each GPU."""
    with warnings.catch_warnings(action="ignore"):  # They would say the same, at more length.
        if not torch.cuda.is_available():
            return Gpus(0, _why_unseen())
        count, built_for = torch.cuda.device_count(), torch.cuda.get_arch_list()
        found = list(map(torch.cuda.get_device_capability, range(count)))
    fit = [index for index in range(count) if _has_kernels(built_for, *found[index])]
    if len(fit) == count or torch.version.hip or not built_for:
        return Gpus(count)
    unfit = min(set(range(count)).difference(fit))
    name, (major, minor) = torch.cuda.get_device_name(unfit), found[unfit]
    fix = _OLDER_WHEEL if major < 8 else "install a later PyTorch"
    if fit:
        fix = f"hide it with CUDA_VISIBLE_DEVICES, or {fix}"
    return Gpus(
        0, f"PyTorch {torch.__version__} has no kernels for {name} (sm_{major}{minor}); {fix}"
    )


def installed_gpus() -> list[tuple[str, str]]:
    """Return each GPU's name and the driver's version, as NVIDIA's own tool reports them."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_NVIDIA_SMI_SECONDS
        )
        return re.findall(r"(.+), (\d+[.\d]*)", listing.stdout)
    return []


def _has_kernels(built_for: list[str], major: int, minor: int) -> bool:
    """A binary runs on later GPUs of its generation, and PTX code on all later GPUs."""
    for kind, generation, step in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        if (int(generation), int(step)) <= (major, minor) and (
            kind == "compute" or int(generation) == major
        ):
            return True
    return False


def _why_unseen() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (gpus := installed_gpus()):
        return None
    name, driver = gpus[0]
    if not (cuda := torch.version.cuda):
        return f"this PyTorch is built without CUDA; install its usual wheel to use {name}"
    release, least = int(driver.partition(".")[0]), _LEAST_DRIVER.get(cuda.partition(".")[0], 0)
    if release < least:
        other_fix = f", or {_OLDER_WHEEL}" if release >= _LEAST_DRIVER["12"] else ""
        return (
            f"the driver of {name} is {driver}, and PyTorch's CUDA {cuda} needs {least} or later; "
            f"update it{other_fix}"
        )
    return (
        f"PyTorch cannot start CUDA on {name}; check CUDA_VISIBLE_DEVICES, and restart the machine "
        f"if its driver was just updated"
    )
