"""Fits the learning-rate schedule to `train.time`, so that the rate has decayed when time is up."""

import time

from orchestrator.runs.records.training import Scores
from orchestrator.tasks.base import RunningMetrics
from orchestrator.training.callbacks import Callback
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.trainer import STEPS_BETWEEN_METRICS, Trainer

# The plan is renewed after this fraction of the remaining steps, so it is exact towards the end.
_REPLAN_FRACTION = 0.2
_FIRST_STEPS = 2


class TimeLimit(Callback):
    """Keeps the schedule as long as the steps and validations that fit before a Unix time.

    `step_seconds` and `validation_seconds` are first guesses, which measurements replace. If later
    epochs will be slower than this trainer's, `step_seconds` is for those, and `is_final` is false.
    """

    def __init__(
        self,
        deadline: float,
        context: DistributedContext,
        step_seconds: float,
        validation_seconds: float,
        *,
        is_final: bool = True,
    ) -> None:
        self.deadline, self.context, self.is_final = deadline, context, is_final
        self.step_seconds, self.validation_seconds = step_seconds, validation_seconds
        self.timed_steps, self.step, self.time = 0, 0, 0.0

    def seconds_left(self) -> float:
        """Return the time until the deadline by the main worker's clock, so that all agree."""
        return self.context.broadcast(self.deadline - time.time())

    def on_epoch_start(self, trainer: Trainer) -> None:
        if not self.time:
            trainer.steps_between_metrics = _FIRST_STEPS
            self._replan(trainer, trainer.position.steps, at_least=1)
        self.step, self.time = trainer.position.steps, time.perf_counter()

    def on_metrics(self, trainer: Trainer, recent: RunningMetrics) -> None:
        steps, seconds = trainer.position.steps - self.step, self._lap()
        self.step = trainer.position.steps
        if self.is_final and steps:
            # The first steps prepare their kernels, so the measurement after them starts afresh.
            weight = steps / (steps + max(self.timed_steps - _FIRST_STEPS, 0) / 2)
            self.step_seconds += (seconds / steps - self.step_seconds) * weight
            self.timed_steps = min(self.timed_steps + steps, STEPS_BETWEEN_METRICS)
        left = self._replan(trainer, self.step, at_least=int(self.timed_steps == _FIRST_STEPS))
        wanted = min(round(left * _REPLAN_FRACTION), 2 * trainer.steps_between_metrics)
        trainer.steps_between_metrics = min(max(wanted, 1), STEPS_BETWEEN_METRICS)

    def on_validation_end(self, trainer: Trainer, scores: Scores) -> None:
        schedule, seconds = trainer.lr_schedule, self._lap()
        if self.is_final:
            self.validation_seconds = seconds
        done = schedule.steps_before(trainer.epoch + 1)
        # A schedule that has run out is not taken up again, as its rate would have to rise.
        if schedule.total > done:
            schedule.end_after(done + self._steps_in(self.seconds_left(), schedule.steps_per_epoch))

    def _replan(self, trainer: Trainer, step: int, at_least: int) -> int:
        """End the schedule with the last step that fits, and return how many are left."""
        schedule, seconds = trainer.lr_schedule, self.seconds_left() - self.validation_seconds
        in_epoch = min(schedule.steps_per_epoch - step, max(int(seconds / self.step_seconds), 0))
        later = self._steps_in(seconds - in_epoch * self.step_seconds, schedule.steps_per_epoch)
        left = max(in_epoch + later, at_least)
        schedule.end_after(max(schedule.steps_before(trainer.epoch) + step, 0) + left)
        return left

    def _steps_in(self, seconds: float, steps_per_epoch: int) -> int:
        """Count the steps that fit from the start of an epoch, with a validation for each epoch."""
        epoch_seconds = steps_per_epoch * self.step_seconds + self.validation_seconds
        epochs, rest = divmod(max(seconds, 0), epoch_seconds)
        partial = max(rest - self.validation_seconds, 0) / self.step_seconds
        return int(epochs) * steps_per_epoch + int(partial)

    def _lap(self) -> float:
        earlier, self.time = self.time, time.perf_counter()
        return self.context.broadcast(self.time - earlier)
