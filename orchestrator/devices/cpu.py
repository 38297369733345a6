"""The CPU as a device. Its faster layers are in the `cpu_` modules beside this one."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from orchestrator.devices.base import Device
from orchestrator.devices.malloc import return_freed_memory
from orchestrator.spec.train import Precision

LANES = 16
"""How many floats the fused kernels handle at once, which is one AVX-512 register."""


class CpuDevice(Device):
    """All the cores that PyTorch uses, with batches small enough for their caches."""

    chunk_values, evaluation_values = 1 << 19, 1 << 22

    def name(self) -> str:
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip()

    def fastest_precision(self) -> Precision:
        features = torch.cpu.get_capabilities()
        return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"

    @property
    def has_fused_kernels(self) -> bool:
        """Whether `cpu_fusion` can run here, and is faster than PyTorch. AMX would outrun it."""
        features = torch.cpu.get_capabilities()
        uses_amx = self.dtype == torch.bfloat16 and features.get("amx_bf16")
        is_supported = platform.system() == "Linux" and features.get("avx2")
        return bool(is_supported and self.dtype != torch.float16 and not uses_amx)

    def fp32_settings(self) -> Sequence[Any]:
        mkldnn: Any = torch.backends.mkldnn
        return [mkldnn.matmul, mkldnn.conv]

    def release_memory(self) -> None:
        return_freed_memory()

    @contextmanager
    def inference(self, layers: nn.Module) -> Iterator[None]:
        # In bf16, timm's plain attention is faster here than PyTorch's fused kernel.
        fused: list[Any] = [each for each in layers.modules() if vars(each).get("fused_attn")]
        for each in fused:
            each.fused_attn = self.dtype == torch.float32
        try:
            with super().inference(layers):
                yield
        finally:
            for each in fused:
                each.fused_attn = True
