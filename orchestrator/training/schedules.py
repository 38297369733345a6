"""The learning rate of every step, as a share of the highest."""

from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from orchestrator.spec.train import Constant, Decay, OneCycle, Schedule, Steps

_ONE_CYCLE_START = 1 / 25


def rate_shares(schedule: Schedule, steps: NDArray[np.int64], total: int) -> NDArray[np.float64]:
    """For the given steps, counted from 0, out of `total`. No step gets a rate of zero."""
    warmup = min(round(schedule.warmup * total), total - 1)
    risen = np.minimum((steps + 1) / (warmup + 1), 1)
    spent = np.maximum(steps - warmup, 0) / (total - warmup)
    match schedule:
        case Constant():
            return risen
        case Decay():
            left = _half_cosine(spent) if schedule.name == "cosine" else 1 - spent
            return risen * (schedule.final + (1 - schedule.final) * left)
        case OneCycle():
            return (1 - (1 - _ONE_CYCLE_START) * _half_cosine(risen)) * _half_cosine(spent)
        case Steps():
            drops = np.searchsorted(sorted(schedule.at), steps / total, side="right")
            return np.asarray(risen * schedule.factor**drops, np.float64)
        case _:
            assert_never(schedule)


def _half_cosine(position: NDArray[np.float64]) -> NDArray[np.float64]:
    """Falls from 1 to 0."""
    return (1 + np.cos(np.pi * position)) / 2
