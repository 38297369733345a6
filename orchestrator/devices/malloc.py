"""Changes how glibc's allocator treats freed memory, and puts its settings back afterwards."""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_MALLOPT_CODES = {"trim_threshold": -1, "mmap_threshold": -3, "mmap_max": -4}
_malloc_lock, _malloc_users = threading.Lock(), 0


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
