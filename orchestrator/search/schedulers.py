"""Population-based training: the worst trials take over the weights of the best, and vary them.

Tune's own PBT draws from an unseeded generator, forgets its state in a kill, and cannot copy the
checkpoint of a trial that is a Ray Train run. So its rule is here, in generations that wait for
each other, which makes the outcome depend on the seed alone.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from random import Random
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from orchestrator.runs.records.search import Stage, Trial
from orchestrator.spec.root import Spec
from orchestrator.spec.train import TrainSpec
from orchestrator.spec.tune import Asha, Choice, Distribution, Integer, Pbt, TuneSpec

_GRACE_SHARE = 1 / 8
_NEVER = 10**12  # A trial ends itself.
_GENERATIONS = 5
_RESAMPLE_CHANCE = 0.25
_FACTORS = (0.8, 1.25)


class AshaScheduler:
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
            for place, objective in trial.standings:
                self.passes(trial.id, place, objective)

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

    def passes(self, trial_id: int, place: float, objective: float) -> bool:
        trial = SimpleNamespace(trial_id=trial_id)
        self.asha.on_trial_add(None, trial)
        # A little past the rung, which ASHA works out with other rounding.
        result = {"place": place * (1 + 1e-9), "merit": objective}
        return bool(self.asha.on_trial_result(None, trial, result) != TrialScheduler.STOP)


class PbtScheduler:
    def __init__(self, spec: Spec, tune: TuneSpec, options: Pbt) -> None:
        self.seed, self.metric, self.space = spec.seed, spec.train.metric, tune.space
        self.quantile, interval = options.quantile, options.interval
        automatic = max(1, spec.train.epochs // _GENERATIONS)
        self.interval = automatic if interval == "auto" else interval

    def pause_at(self, trial: Trial) -> int:
        return saved_epochs(trial) + self.interval

    def successors(self, trials: Collection[Trial]) -> Iterator[Trial]:
        """Between two generations, the new record of each trial that is replaced."""
        living = [trial for trial in trials if trial.status == "running"]
        epoch = min(map(saved_epochs, living), default=0)
        is_settled = any(trial.lineage and trial.lineage[-1].epoch > epoch for trial in trials)
        if not epoch or is_settled or any(saved_epochs(trial) != epoch for trial in living):
            return
        living.sort(key=lambda trial: trial.history.epochs[epoch - 1].rank(self.metric))
        count = min(math.ceil(len(living) * self.quantile), len(living) // 2)
        for loser in (trial for trial in living[:count] if not trial.is_own):
            random = Random(f"{self.seed}/{epoch}/{loser.id}")
            parent = random.choice(living[-count:])
            params = {
                path: _varied(each, parent.params[path], random)
                for path, each in self.space.items()
            }
            ancestry = parent.lineage or [Stage(epoch=1, trial=parent.id, params=parent.params)]
            lineage = [*ancestry, Stage(epoch=epoch + 1, trial=loser.id, params=params)]
            inherited = {"history": parent.history, "saved": parent.saved}
            yield loser.model_copy(update={**inherited, "params": params, "lineage": lineage})


def saved_epochs(trial: Trial) -> int:
    return trial.saved.epoch if trial.saved else 0


def _varied(distribution: Distribution, value: Any, random: Random) -> Any:
    if random.random() < _RESAMPLE_CHANCE or not distribution.holds(value):
        return distribution.draw(random)
    values = distribution.values
    if isinstance(distribution, Choice):
        neighbour = values.index(value) + random.choice((-1, 1))
        return values[min(max(neighbour, 0), len(values) - 1)]
    varied = min(max(value * random.choice(_FACTORS), values[0]), values[1])
    return round(varied) if isinstance(distribution, Integer) else varied
