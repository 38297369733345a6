"""Fits the learning-rate schedule to `train.time`, so that the rate has decayed when time is up."""

import time
from collections.abc import Callable

from orchestrator.runs.records.run import Deadline
from orchestrator.runs.records.training import Scores
from orchestrator.tasks.base import RunningMetrics
from orchestrator.training.callbacks import Callback
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.speed import seconds_per_image
from orchestrator.training.trainer import STEPS_BETWEEN_METRICS, Trainer

# The plan is renewed after this fraction of the remaining steps, so it is exact towards the end.
_REPLAN_FRACTION = 0.2
_FIRST_STEPS = 2
# Storing the model and loading it back takes about this long, and this much for each parameter.
_STORING_SECONDS, _STORING_SECONDS_PER_PARAMETER = 0.2, 1.5e-8
_TIMING_FRACTION, _MOST_TIMING_SECONDS = 0.025, 0.6


class TimeLimit(Callback):
    """Keeps the schedule as long as the steps and validations that fit before a deadline.

    Call `keep_time_for_scoring` and `expect` before each trainer that it is given to.
    """

    def __init__(self, deadline: Deadline, context: DistributedContext) -> None:
        self.deadline, self.context = deadline, context
        self.started, self.end = time.time(), deadline.time
        self.pass_seconds = 0.0
        """The time of one image's forward pass in fp32."""

    def keep_time_for_scoring(
        self, score: Callable[[int], object], batch_size: int, parameters: int, passes: float = 0
    ) -> None:
        """Time `score` on some images once, and end early enough to store and test the model.

        Calibrating it takes so many more forward `passes` of one image.
        """
        if self.pass_seconds:
            return
        seconds = min((self.end - time.time()) * _TIMING_FRACTION, _MOST_TIMING_SECONDS)
        self.pass_seconds = self.context.broadcast(seconds_per_image(score, batch_size, seconds))
        self.end -= (self.deadline.images_to_score + passes) * self.pass_seconds
        self.end -= _STORING_SECONDS + _STORING_SECONDS_PER_PARAMETER * parameters
        self.end -= max(self.end - self.started, 0) * (1 - self.deadline.fraction)

    def release(self, images: int) -> None:
        """Give training the time that was kept for scoring images whose features are now cached."""
        self.end += images * self.pass_seconds

    def expect(
        self, passes_per_step: float, passes_per_validation: float, *, is_final: bool
    ) -> None:
        """Take first guesses of the work, counted in forward passes of one image.

        Measurements replace them, unless later epochs will be slower and so `is_final` is false.
        """
        seconds = self.pass_seconds / self.context.size
        self.step_seconds = seconds * passes_per_step
        self.validation_seconds = seconds * passes_per_validation
        self.is_final, self.timed_steps, self.step, self.time = is_final, 0, 0, 0.0

    def seconds_left(self) -> float:
        """Return the time that is left for training by the main worker's clock, so all agree."""
        return self.context.broadcast(self.end - time.time())

    def restart_timing(self) -> None:
        """Leave a pause that has just ended out of the measured speed of steps and validation."""
        self.time = time.perf_counter()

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
