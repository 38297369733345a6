"""What this machine is good at, and the process settings that let PyTorch reach it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.devices.global_state import GLOBAL_STATE_LOCK
from orchestrator.spec.train import Precision

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def fastest_precision(device: torch.device) -> Precision:
    """A 16-bit type only where the hardware computes in it; emulation is slower than fp32."""
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip()


def keep_freed_memory() -> None:
    """Stops glibc from unmapping large blocks, which every step would have to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """So that a notebook does not sit on a finished run's memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def exact_kernels(*, tuned: bool) -> Iterator[None]:
    """Makes fp32 mean fp32 on a GPU. With `tuned`, cuDNN times its kernels and picks the best."""
    with (
        GLOBAL_STATE_LOCK,
        torch.backends.cudnn.flags(enabled=True, benchmark=tuned, allow_tf32=False),
    ):
        yield
