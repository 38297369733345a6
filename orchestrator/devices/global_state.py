"""Process-wide state that we borrow and then put back: random generators, TF32 and malloc.

Layers draw their first weights and their dropout masks from the global generators, and cannot be
given others. So threads take turns: one that seeds a generator or changes a PyTorch setting holds
`GLOBAL_STATE_LOCK` until it has put the earlier state back.
"""

import ctypes
import os
import platform
import random
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

GLOBAL_STATE_LOCK = threading.RLock()

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_MALLOPT_CODES = {"trim_threshold": -1, "mmap_threshold": -3, "mmap_max": -4}
_malloc_lock, _malloc_users = threading.Lock(), 0


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generators for the block, and leave the caller's streams as they were.

    Python's and NumPy's are included, because a user's module may draw from them.
    """
    with GLOBAL_STATE_LOCK, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def full_fp32(backends: Sequence[Any]) -> Iterator[None]:
    """Stop these parts of `torch.backends` from computing fp32 in TF32 or bf16, for the block.

    Only `fp32_precision` is used, as the older flags raise an error once anybody has set that.
    """
    with ExitStack() as stack:
        for backend in backends:
            if backend.fp32_precision != "ieee":
                stack.callback(_restore_precision, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def _restore_precision(backend: Any, value: str) -> None:
    backend.fp32_precision = "none"  # It may only have followed a more general setting.
    if backend.fp32_precision != value:
        backend.fp32_precision = value


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Stop glibc from unmapping large blocks, which every step would have to fault in again.

    Blocks may nest and may overlap between threads. The last one to end restores the settings.
    """
    global _malloc_users
    with _malloc_lock:
        _malloc_users += 1
        _mallopt(mmap_max=0, trim_threshold=2**31 - 1)
    try:
        yield
    finally:
        with _malloc_lock:
            _malloc_users -= 1
            if not _malloc_users:
                _mallopt(**_usual_malloc_settings())


def return_freed_memory() -> None:
    """Give free memory back to the system, so that a notebook does not sit on a finished run's."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _usual_malloc_settings() -> dict[str, int]:
    """glibc cannot be asked for its settings, so they are worked out from the environment."""
    # Left alone, glibc raises both thresholds up to these values as large blocks are freed. Any
    # `mallopt` ends that for good, and its low first values would then slow the caller down.
    settings = {"mmap_max": 1 << 16, "mmap_threshold": 32 << 20, "trim_threshold": 64 << 20}
    tunables = dict(re.findall(r"glibc\.malloc\.(\w+)=(\w+)", os.getenv("GLIBC_TUNABLES", "")))
    for name in settings:
        chosen = tunables.get(name) or os.getenv(f"MALLOC_{name.upper()}_", "")
        if re.fullmatch(r"0|[1-9][0-9]*|0x[0-9a-fA-F]+", chosen):
            settings[name] = min(int(chosen, 0), 2**31 - 1)
    return settings


def _mallopt(**settings: int) -> None:
    if _GLIBC:
        for name, value in settings.items():
            _GLIBC.mallopt(_MALLOPT_CODES[name], value)
