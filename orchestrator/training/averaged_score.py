"""The score that a network could expect if its rate decayed now.

A high rate makes the weights bounce around a good place, so mid-schedule it scores below a low rate
that it will overtake. The mean of those weights is near where a decaying rate would settle.
"""

import math

from orchestrator.models.classifier import Classifier
from orchestrator.spec.train import Constant
from orchestrator.training.averaging import WeightAverage
from orchestrator.training.evaluation import score
from orchestrator.training.trainer import Trainer

_SHARE_OF_EPOCH = 0.25
_SNAPSHOTS = 16


class AveragedWeightsScore:
    """Watches one epoch."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.taken = trainer, 0
        self.images = len(trainer.train_feed.split)
        self.settles = not isinstance(trainer.spec.train.schedule, Constant) and not trainer.average
        self.average: WeightAverage | None = None

    def observe(self, images_done: int) -> None:
        due = 1 - _SHARE_OF_EPOCH * (1 - (self.taken + 1) / _SNAPSHOTS)
        if self.settles and images_done >= due * self.images:
            # Not sooner, as the epoch may have begun by building the network anew.
            self.average = self.average or WeightAverage(self.trainer.network)
            self.average.update(decay=self.taken / (self.taken + 1))
            self.taken += 1

    def objective(self) -> float:
        trainer, metric = self.trainer, self.trainer.spec.train.metric
        plain = trainer.history.epochs[-1].objective(metric)
        if self.average is None or self.taken < 2:
            return plain
        trainer.team.broadcast_buffers(self.average.network)
        members = [(trainer.preparation.scaler, self.average.network)]
        classifier = Classifier(members, trainer.spec.data.test_augment)
        settled = score(classifier, trainer.model_plan, trainer.validation_feed, trainer.team)
        return max(plain, settled.objective(metric)) if math.isfinite(settled.loss) else plain
