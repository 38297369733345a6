"""Keeps PyTorch's threads within the cores that this process may use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.limits import usable_cores


def usable_threads() -> int:
    """Return PyTorch's thread count, lowered to a CPU quota, which PyTorch itself ignores."""
    return min(torch.get_num_threads(), usable_cores())


@contextmanager
def limited_threads() -> Iterator[None]:
    """Use at most `usable_threads` in the block, and then restore the caller's count.

    Further threads would spend the quota on spinning, and then all would wait for its next period.
    """
    earlier = torch.get_num_threads()
    _set_threads(usable_threads())
    try:
        yield
    finally:
        _set_threads(earlier)


def _set_threads(count: int) -> None:
    if count != torch.get_num_threads():  # Any call turns MKL's own choice of threads off for good.
        torch.set_num_threads(count)
