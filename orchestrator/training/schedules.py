"""Learning-rate schedules. A new one is a case in `lr_factors`."""

from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.sampling import batch_sizes
from orchestrator.runs.records.run import ScheduleSpan
from orchestrator.spec.train import Constant, DecaySchedule, OneCycle, Schedule, Steps, TrainSpec

_ONE_CYCLE_START = 1 / 25


class LRSchedule:
    """The learning rate of every step in a `span` of epochs over so many training `images`.

    It decays over `total` steps, which `train.steps` or a time limit may put before the span's end.
    """

    def __init__(self, train: TrainSpec, span: ScheduleSpan, images: int) -> None:
        self.train, self.span, self.images = train, span, images
        self.steps_per_epoch = len(batch_sizes(images, train.batch_size))
        self.span_steps = self.steps_before(span.last_epoch + 1)
        self.total = self.most_steps = min(self.span_steps, train.steps or self.span_steps)

    @property
    def warmup_end(self) -> int:
        """The step at which the warm-up ends, counted from the start of the run."""
        return round(self.train.schedule.warmup * self.total) - self.steps_before(1)

    @property
    def epochs(self) -> float:
        """The epochs of the whole run, of which the last may be a fraction."""
        return self.span.first_epoch - 1 + self.total / self.steps_per_epoch

    def steps_before(self, epoch: int) -> int:
        """Count the schedule's steps before an epoch."""
        return self.steps_per_epoch * (epoch - self.span.first_epoch)

    def end_after(self, steps: int) -> None:
        """Fit the schedule to so many steps in all, if the spec allows as many."""
        self.total = min(steps, self.most_steps)

    def is_cut_short_by(self, epoch: int) -> bool:
        """Say whether the schedule runs out within this epoch, and before the end of its span."""
        return self.total <= self.steps_before(epoch + 1) and self.total < self.span_steps

    def lrs(self, epoch: int, step: int, count: int) -> list[float]:
        """Return the rates of up to `count` steps from `step` on, within the epoch and `total`."""
        first = self.steps_before(epoch)
        end = min(first + min(step + count, self.steps_per_epoch), self.total)
        factors = lr_factors(self.train.schedule, np.arange(first + step, end), self.total)
        return list(map(float, self.train.optimizer.lr * factors))


def lr_factors(schedule: Schedule, steps: NDArray[np.int64], total: int) -> NDArray[np.float64]:
    """Return fractions of the peak lr, never zero, for steps counted from 0 out of `total`."""
    warmup = min(round(schedule.warmup * total), total - 1)
    risen = np.minimum((steps + 1) / (warmup + 1), 1)
    spent = np.maximum(steps - warmup, 0) / (total - warmup)
    match schedule:
        case Constant():
            return risen
        case DecaySchedule():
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
    """Fall from 1 to 0 as `position` goes from 0 to 1."""
    return np.asarray((1 + np.cos(np.pi * position)) / 2)
