"""Finds the `Device` for a `torch.device`. A new kind of device is registered here."""

import torch

from orchestrator.devices.base import Device
from orchestrator.devices.cpu import CpuDevice
from orchestrator.devices.cuda import CudaDevice
from orchestrator.spec.train import Precision

_DEVICES: dict[str, type[Device]] = {"cpu": CpuDevice, "cuda": CudaDevice}


def get_device(device: torch.device, precision: Precision = "fp32") -> Device:
    """Return the `Device` that trains on `device` in this precision."""
    return _DEVICES[device.type](device, precision)


def best_device() -> torch.device:
    """Return a GPU if PyTorch sees one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fastest_precision(device: torch.device) -> Precision:
    """Return the precision that `train.precision: auto` stands for on this device."""
    return get_device(device).fastest_precision()
