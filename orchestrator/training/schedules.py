"""The learning rate of every step."""

from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.sampling import batch_sizes
from orchestrator.runs.records.run import Span
from orchestrator.spec.train import Constant, Decay, OneCycle, Schedule, Steps, TrainSpec

_ONE_CYCLE_START = 1 / 25


class LRSchedule:
    """The rates of one schedule, which starts at the first epoch of `span`."""

    def __init__(self, train: TrainSpec, span: Span, images: int) -> None:
        self.train, self.per_epoch = train, len(batch_sizes(images, train.batch_size))
        self.first_step = self.per_epoch * (span.first_epoch - 1)
        self.total = self.per_epoch * (span.last_epoch - span.first_epoch + 1)
        self.warmed_up = self.first_step + round(train.schedule.warmup * self.total)

    def rates(self, epoch: int) -> list[float]:
        steps = np.arange(self.per_epoch) + self.per_epoch * (epoch - 1) - self.first_step
        shares = rate_shares(self.train.schedule, steps, self.total)
        return list(map(float, self.train.optimizer.lr * shares))


def rate_shares(schedule: Schedule, steps: NDArray[np.int64], total: int) -> NDArray[np.float64]:
    """Shares of the highest rate, for steps counted from 0 out of `total`. None is zero."""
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
    return np.asarray((1 + np.cos(np.pi * position)) / 2)
