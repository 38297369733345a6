"""The score that a network could expect if its rate decayed now.

A high rate makes the weights bounce around a good place, so mid-schedule it scores below a low rate
that it will overtake. The mean of those weights is near where a decaying rate would settle.
"""

import math

from orchestrator.models.classifier import Classifier
from orchestrator.spec.train import Constant
from orchestrator.training.averaging import WeightAverage
from orchestrator.training.engine import Engine
from orchestrator.training.evaluation import score

_SHARE_OF_EPOCH = 0.25
_SNAPSHOTS = 16


class Outlook:
    """Watches one epoch."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.taken = engine, 0
        self.images = len(engine.train_feed.split)
        self.settles = not isinstance(engine.spec.train.schedule, Constant) and not engine.average
        self.average: WeightAverage | None = None

    def observe(self, images_done: int) -> None:
        due = 1 - _SHARE_OF_EPOCH * (1 - (self.taken + 1) / _SNAPSHOTS)
        if self.settles and images_done >= due * self.images:
            # Not sooner, as the epoch may have begun by building the network anew.
            self.average = self.average or WeightAverage(self.engine.network)
            self.average.update(decay=self.taken / (self.taken + 1))
            self.taken += 1

    def merit(self) -> float:
        engine, metric = self.engine, self.engine.spec.train.metric
        plain = engine.history.epochs[-1].merit(metric)
        if self.average is None or self.taken < 2:
            return plain
        engine.team.adopt_leaders_buffers(self.average.network)
        members = [(engine.preparation.scaler, self.average.network)]
        classifier = Classifier(members, engine.spec.data.test_augment)
        settled = score(classifier, engine.blueprint, engine.validation_feed, engine.team)
        return max(plain, settled.merit(metric)) if math.isfinite(settled.loss) else plain
