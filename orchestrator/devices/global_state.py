"""Process-wide state that we borrow and then put back: random generators and TF32.

Layers draw their first weights and their dropout masks from the global generators, and cannot be
given others. So threads take turns: one that seeds a generator or changes a PyTorch setting holds
`GLOBAL_STATE_LOCK` until it has put the earlier state back.
"""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

GLOBAL_STATE_LOCK = threading.RLock()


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
