"""Random generators and PyTorch settings, which all the threads of a process share.

Layers draw their first weights and their dropout masks from the global generators, and cannot be
given others. So threads take turns: one that seeds a generator or changes a setting holds
`GLOBAL_STATE_LOCK` until it has put the earlier state back.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

GLOBAL_STATE_LOCK = threading.RLock()
_CPU = torch.device("cpu")


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds the global generators for the block, and leaves the caller's streams as they were.

    Python's and NumPy's are included, because a user's module may draw from them.
    """
    gpus = [device] if device.type == "cuda" else []
    with GLOBAL_STATE_LOCK, torch.random.fork_rng(devices=gpus):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
