"""The CPU as a device. Its faster layers are in `cpu_layers` and `cpu_convolution`."""

import platform

import torch

from orchestrator.devices.base import Device
from orchestrator.spec.train import Precision


class CpuDevice(Device):
    """All the cores that PyTorch uses, with batches small enough for their caches."""

    chunk_values, evaluation_values = 1 << 19, 1 << 22

    def name(self) -> str:
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip()

    def fastest_precision(self) -> Precision:
        features = torch.cpu.get_capabilities()
        return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
