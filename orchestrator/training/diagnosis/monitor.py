"""Decides when there is firm evidence that a run cannot learn.

A flat loss is not evidence: sigmoid networks, tiny rates, long warm-ups and imbalanced data all
sit at the level of guessing for long. So a flat loss only prompts a look inside the network, and
a run is dead only if its answer has ceased to depend on the image and shows no sign of recovering.
"""

import math

import numpy as np

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.diagnosis import Finding
from orchestrator.runs.records.training import History, Scores
from orchestrator.training.diagnosis.findings import Explainer, overfitting
from orchestrator.training.diagnosis.probe import Probe, Reading
from orchestrator.training.schedules import LRSchedule
from orchestrator.training.step import RunningMetrics

_WINDOW_STEPS = 100
_WINDOWS_OF_EVIDENCE = 3
_LONGEST_PAUSE_STEPS = 800
# A loss above this share of a guesser's has not begun to fall.
_FLAT, _FALLEN = 0.97, 0.9
_BLOWN_UP = 5
_ABOVE_GUESSING = 0.05


class Monitor:
    def __init__(
        self, probe: Probe, explain: Explainer, data: DataSummary, lr_schedule: LRSchedule
    ) -> None:
        self.probe, self.explain, self.lr_schedule = probe, explain, lr_schedule
        self.is_on = lr_schedule.train.diagnose
        shares = np.array([count for count in data.class_counts["train"] if count])
        shares = shares / shares.sum()
        self.guessing_loss = float(-shares @ np.log(shares))
        self.guessing_accuracy = float(shares.max())
        self.uniform_loss = math.log(len(data.classes))
        self.window, self.window_start = RunningMetrics(), 0
        self.blown_up: list[float] = []
        self.readings: list[Reading] = []
        self.pause, self.paused_until = _WINDOW_STEPS, 0
        self.has_spiked = self.has_fallen = False

    def take_up(self, history: History) -> None:
        """Goes on from the epochs of a checkpoint."""
        self.window_start = len(history.epochs) * self.lr_schedule.per_epoch
        for epoch in history.epochs:
            self._remember(epoch.train_loss)

    def watch(self, recent: RunningMetrics, epoch: int, step: int) -> Finding | None:
        """Windows run across epochs, so a small dataset gets as many steps as a large one."""
        if not math.isfinite(recent.loss):
            return self.explain.not_finite(recent.loss, self.probe.now(), epoch, step)
        self._remember(recent.loss)
        self.window += recent
        if not self.is_on or step - self.window_start < _WINDOW_STEPS:
            return None
        window, self.window, self.window_start = self.window, RunningMetrics(), step
        if window.loss < _FLAT * self.guessing_loss:
            self.blown_up, self.readings, self.pause = [], [], _WINDOW_STEPS
            return None
        if self._has_diverged(window):
            return self.explain.blown_up(
                window.loss, self.probe.at_start, epoch, step, is_fatal=True
            )
        if step >= self.paused_until and self._is_dead(step):
            return self._dead(self.readings[-1], epoch, step)
        return None

    def after_validation(self, validation: Scores, epoch: int) -> Finding | None:
        if math.isfinite(validation.loss):
            return None
        step = epoch * self.lr_schedule.per_epoch
        return self.explain.not_finite(validation.loss, self.probe.now(), epoch, step)

    def review(self, history: History, *, is_last: bool) -> Finding | None:
        """What the epochs so far show and, at the end, whether anything was learned."""
        if not self.is_on or history.validation is None:
            return None
        epoch, best = len(history.epochs), history.validation
        step = epoch * self.lr_schedule.per_epoch
        if is_last and self._is_blown_up(loss := history.epochs[-1].train_loss):
            is_lost = self._is_blown_up(best.loss) and self._is_poor(best.accuracy)
            return self.explain.blown_up(loss, self.probe.at_start, epoch, step, is_fatal=is_lost)
        if forgetting := self.explain.forgetting(history, step):
            return forgetting
        if not is_last or self._has_learned(best):
            return overfitting(history, self.explain.spec, step)
        reading, start = self.probe.now(), self.probe.at_start
        is_waking = step < self.lr_schedule.warmed_up or reading.has_doubled_since(start)
        if reading.cut_at or (reading.is_faint and not is_waking):
            return self._dead(reading, epoch, step)
        if reading.is_weak and start.is_weak and not self.has_spiked:
            return self.explain.vanishing(start, reading, epoch, step, is_fatal=False)
        return self.explain.unlearned(best, self.has_spiked, epoch, step)

    def _remember(self, loss: float) -> None:
        self.has_spiked |= loss > 2 * self.uniform_loss
        self.has_fallen |= loss < _FALLEN * self.guessing_loss

    def _is_blown_up(self, loss: float) -> bool:
        # Apart, so that the first loss is looked up only for a run in trouble.
        return loss > _BLOWN_UP * self.uniform_loss and loss > _BLOWN_UP * self.probe.at_start.loss

    def _is_poor(self, accuracy: float) -> bool:
        return accuracy < (self.guessing_accuracy + 1) / 2

    def _has_diverged(self, window: RunningMetrics) -> bool:
        counts = self._is_poor(window.accuracy) and self._is_blown_up(window.loss)
        self.blown_up = [*self.blown_up, window.loss] if counts else []
        # A spike that is dying down may yet be survived.
        return len(self.blown_up) >= _WINDOWS_OF_EVIDENCE and window.loss > self.blown_up[-2] / 2

    def _is_dead(self, step: int) -> bool:
        reading = self.probe.now()
        if not reading.is_weak:
            self.pause = min(2 * self.pause, _LONGEST_PAUSE_STEPS)
            self.paused_until = step + self.pause
        # No gradient crosses a cut, but a faint signal may wake once the rate is up.
        counts = reading.cut_at or (reading.is_faint and step >= self.lr_schedule.warmed_up)
        self.readings = [*self.readings, reading][-_WINDOWS_OF_EVIDENCE:] if counts else []
        if len(self.readings) < _WINDOWS_OF_EVIDENCE:
            return False
        is_cut = all(each.cut_at for each in self.readings)
        return is_cut or not reading.has_grown_since(self.readings[0])

    def _dead(self, reading: Reading, epoch: int, step: int) -> Finding:
        if self.probe.at_start.is_weak and not (self.has_spiked or self.has_fallen):
            return self.explain.vanishing(self.probe.at_start, reading, epoch, step, is_fatal=True)
        return self.explain.collapsed(reading, self.has_spiked, epoch, step)

    def _has_learned(self, scores: Scores) -> bool:
        truths, answers = np.array([scores.images_per_class(), scores.answers_per_class()])
        if np.count_nonzero(truths) < 2:
            return True  # These images cannot tell.
        # Balanced, since on imbalanced data a good model's accuracy is close to a guesser's.
        beats_guessing = scores.balanced_accuracy > 1 / np.count_nonzero(truths) + _ABOVE_GUESSING
        is_falling = scores.loss < _FLAT * self.guessing_loss
        return bool(np.count_nonzero(answers) > 1 and (beats_guessing or is_falling))
