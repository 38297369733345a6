"""Decides when there is firm evidence that a run cannot learn.

A flat loss is not evidence: sigmoid networks, tiny learning rates, long warm-ups and imbalanced
data all sit at the baseline for long. So a flat loss only prompts a look inside the network, and
a run is dead only if its answer has ceased to depend on the image and shows no sign of recovering.
"""

import math
from collections.abc import Sequence

import numpy as np

from orchestrator.errors import CannotLearnError
from orchestrator.runs.records.training import Epoch, Finding, History, Scores
from orchestrator.tasks.base import Baseline, RunningMetrics
from orchestrator.training.callbacks import Callback
from orchestrator.training.diagnosis.findings import FindingFactory, overfitting
from orchestrator.training.diagnosis.probe import ActivationProbe, ActivationStats
from orchestrator.training.schedules import LRSchedule
from orchestrator.training.trainer import Trainer

_WINDOW_STEPS = 100
_WINDOWS_OF_EVIDENCE = 3
_LONGEST_PAUSE_STEPS = 800
# A loss above this fraction of the baseline's has not begun to fall.
_FLAT, _FALLEN = 0.97, 0.9
_BLOWN_UP = 5
_ABOVE_GUESSING = 0.05


class Monitor(Callback):
    """Adds findings to the trainer's history, and raises `CannotLearnError` for a fatal one."""

    def __init__(
        self,
        probe: ActivationProbe,
        explain: FindingFactory,
        baseline: Baseline,
        lr_schedule: LRSchedule,
        earlier_epochs: Sequence[Epoch],
    ) -> None:
        self.probe, self.explain, self.baseline = probe, explain, baseline
        self.lr_schedule, self.is_on = lr_schedule, lr_schedule.train.diagnose
        self.window = RunningMetrics()
        self.window_start = len(earlier_epochs) * lr_schedule.steps_per_epoch
        self.blown_up: list[float] = []
        self.signals: list[ActivationStats] = []
        self.pause, self.paused_until = _WINDOW_STEPS, 0
        self.has_spiked = self.has_fallen = False
        for epoch in earlier_epochs:
            self._remember(epoch.train_loss)

    def on_metrics(self, trainer: Trainer, recent: RunningMetrics) -> None:
        _record(trainer, self._watch(recent, trainer.epoch, trainer.global_step))

    def on_validation_end(self, trainer: Trainer, scores: Scores) -> None:
        if not math.isfinite(scores.loss):
            when = trainer.epoch, trainer.global_step
            _record(trainer, self.explain.not_finite(scores.loss, self.probe.now(), *when))

    def on_epoch_end(self, trainer: Trainer) -> None:
        _record(trainer, self.review(trainer.history, is_last=trainer.is_done))

    def _watch(self, recent: RunningMetrics, epoch: int, step: int) -> Finding | None:
        """Judge windows that run across epochs, so a small dataset gets as many steps as any."""
        if not math.isfinite(recent.loss):
            return self.explain.not_finite(recent.loss, self.probe.now(), epoch, step)
        self._remember(recent.loss)
        self.window += recent
        if not self.is_on or step - self.window_start < _WINDOW_STEPS:
            return None
        window, self.window, self.window_start = self.window, RunningMetrics(), step
        if window.loss < _FLAT * self.baseline.loss:
            self.blown_up, self.signals, self.pause = [], [], _WINDOW_STEPS
            return None
        if self._has_diverged(window):
            return self.explain.blown_up(
                window.loss, self.probe.at_start, epoch, step, is_fatal=True
            )
        if step >= self.paused_until and self._is_dead(step):
            return self._dead(self.signals[-1], epoch, step)
        return None

    def review(self, history: History, *, is_last: bool) -> Finding | None:
        """Return what the epochs so far show and, at the end, whether anything was learned."""
        if not self.is_on or history.validation is None:
            return None
        epoch, best = len(history.epochs), history.validation
        step = epoch * self.lr_schedule.steps_per_epoch
        if is_last and self._is_blown_up(loss := history.epochs[-1].train_loss):
            is_lost = self._is_blown_up(best.loss) and self._is_poor(best.accuracy)
            return self.explain.blown_up(loss, self.probe.at_start, epoch, step, is_fatal=is_lost)
        if forgetting := self.explain.forgetting(history, step):
            return forgetting
        if not is_last or self._has_learned(best):
            return overfitting(history, self.explain.spec, step)
        signal, start = self.probe.now(), self.probe.at_start
        is_waking = step < self.lr_schedule.warmup_end or signal.has_doubled_since(start)
        if signal.cut_at or (signal.is_faint and not is_waking):
            return self._dead(signal, epoch, step)
        if signal.is_weak and start.is_weak and not self.has_spiked:
            return self.explain.vanishing(start, signal, epoch, step, is_fatal=False)
        return self.explain.unlearned(best, self.has_spiked, epoch, step)

    def _remember(self, loss: float) -> None:
        self.has_spiked |= loss > 2 * self.baseline.untrained_loss
        self.has_fallen |= loss < _FALLEN * self.baseline.loss

    def _is_blown_up(self, loss: float) -> bool:
        # The cheap test comes first, so that only a run in trouble pays for the probe.
        is_high = loss > _BLOWN_UP * self.baseline.untrained_loss
        return is_high and loss > _BLOWN_UP * self.probe.at_start.loss

    def _is_poor(self, accuracy: float | None) -> bool:
        return accuracy is None or accuracy < (self.baseline.accuracy + 1) / 2

    def _has_diverged(self, window: RunningMetrics) -> bool:
        counts = self._is_poor(window.accuracy) and self._is_blown_up(window.loss)
        self.blown_up = [*self.blown_up, window.loss] if counts else []
        # A spike that is dying down may yet be survived.
        return len(self.blown_up) >= _WINDOWS_OF_EVIDENCE and window.loss > self.blown_up[-2] / 2

    def _is_dead(self, step: int) -> bool:
        signal = self.probe.now()
        if not signal.is_weak:
            self.pause = min(2 * self.pause, _LONGEST_PAUSE_STEPS)
            self.paused_until = step + self.pause
        # No gradient crosses a cut, but a faint signal may wake once the lr is up.
        counts = signal.cut_at or (signal.is_faint and step >= self.lr_schedule.warmup_end)
        self.signals = [*self.signals, signal][-_WINDOWS_OF_EVIDENCE:] if counts else []
        if len(self.signals) < _WINDOWS_OF_EVIDENCE:
            return False
        is_cut = all(each.cut_at for each in self.signals)
        return is_cut or not signal.has_grown_since(self.signals[0])

    def _dead(self, signal: ActivationStats, epoch: int, step: int) -> Finding:
        if self.probe.at_start.is_weak and not (self.has_spiked or self.has_fallen):
            return self.explain.vanishing(self.probe.at_start, signal, epoch, step, is_fatal=True)
        return self.explain.collapsed(signal, self.has_spiked, epoch, step)

    def _has_learned(self, scores: Scores) -> bool:
        is_falling = scores.loss < _FLAT * self.baseline.loss
        if scores.balanced_accuracy is None:
            if "auc" in scores.metrics:
                return is_falling or scores.metrics["auc"] > 0.5 + _ABOVE_GUESSING
            # A regression's loss is also low where the validation images happen to vary less.
            return scores.metrics.get("r2", 1) > _ABOVE_GUESSING
        truths, answers = np.array([scores.images_per_class(), scores.answers_per_class()])
        if np.count_nonzero(truths) < 2:
            return True  # These images cannot tell.
        # On imbalanced data, a good model's plain accuracy is close to the baseline's.
        beats_guessing = scores.balanced_accuracy > 1 / np.count_nonzero(truths) + _ABOVE_GUESSING
        return bool(np.count_nonzero(answers) > 1 and (beats_guessing or is_falling))


def _record(trainer: Trainer, finding: Finding | None) -> None:
    if finding:
        trainer.history = trainer.history.model_copy(update={"findings": [finding]})
        if finding.is_fatal:
            raise CannotLearnError(finding.headline)
