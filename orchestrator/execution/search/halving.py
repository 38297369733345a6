"""Ray Tune's ASHA, with rungs at shares of each trial's own schedule."""

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from orchestrator.runs.records.search import Trial
from orchestrator.spec.train import TrainSpec
from orchestrator.spec.tune import Asha

_GRACE_SHARE = 1 / 8
_NEVER = 10**12  # A trial ends itself.


class Halving:
    def __init__(self, options: Asha, train: TrainSpec, earlier: Iterable[Trial]) -> None:
        self.epochs, self.reduction, grace = train.epochs, options.reduction, options.grace_epochs
        self.grace = math.ceil(train.epochs * _GRACE_SHARE) if grace == "auto" else grace
        self.asha: Any = ASHAScheduler(
            time_attr="place",
            metric="merit",
            mode="max",
            max_t=_NEVER,
            grace_period=self.grace,
            reduction_factor=self.reduction,
            stop_last_trials=False,
        )
        # `Tuner.restore` would forget the rungs.
        for trial in earlier:
            for place, merit in trial.standings:
                self.passes(trial.id, place, merit)

    def rungs(self, train: TrainSpec) -> dict[int, float]:
        """The epochs after which a trial is judged, each with its place in the spec's epochs.

        Trials of other lengths meet where their rates have decayed alike, and none in warm-up.
        """
        rungs, place = {}, float(self.grace)
        while place < self.epochs:
            epoch = math.ceil(place * train.epochs / self.epochs)
            if train.schedule.warmup * train.epochs <= epoch < train.epochs:
                rungs[epoch] = place
            place *= self.reduction
        return rungs

    def passes(self, trial_id: int, place: float, merit: float) -> bool:
        trial = SimpleNamespace(trial_id=trial_id)
        self.asha.on_trial_add(None, trial)
        # A little past the rung, which ASHA works out with other rounding.
        result = {"place": place * (1 + 1e-9), "merit": merit}
        return bool(self.asha.on_trial_result(None, trial, result) != TrialScheduler.STOP)
