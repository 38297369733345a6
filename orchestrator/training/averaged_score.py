"""The score that a model could expect if its learning rate decayed now, by which ASHA judges it.

A high lr makes the weights bounce around a good point, so mid-schedule it scores below a low lr
that it will overtake. The mean of those weights is near where a decaying lr would settle.
"""

import math

from orchestrator.spec.train import Constant
from orchestrator.training.callbacks import Callback
from orchestrator.training.optimizers import WeightAverage
from orchestrator.training.trainer import Trainer

_FRACTION_OF_EPOCH = 0.25
_SNAPSHOTS = 16


class AveragedWeightsScore(Callback):
    """Averages the weights over the last quarter of one epoch, and then scores that average."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.snapshots = trainer, 0
        will_settle = not isinstance(trainer.config.schedule, Constant) and not trainer.average
        # With these settings, the moving average is the plain mean of the snapshots.
        self.average = WeightAverage(trainer.model, decay=1, ramp_steps=1) if will_settle else None

    def on_step_end(self, trainer: Trainer) -> None:
        due = 1 - _FRACTION_OF_EPOCH * (1 - (self.snapshots + 1) / _SNAPSHOTS)
        if self.average and trainer.images_done >= due * trainer.lr_schedule.images:
            self.average.update(self.snapshots)
            self.snapshots += 1

    def objective(self) -> float:
        """Return the better of the epoch's own validation objective and that of the average."""
        metric = self.trainer.config.chosen_metric
        plain = self.trainer.history.epochs[-1].objective(metric)
        if self.average is None or self.snapshots < 2:
            return plain
        settled = self.trainer.validate(self.average.model)
        return max(plain, settled.objective(metric)) if math.isfinite(settled.loss) else plain
