"""Population-based training: the worst trials take over the weights of the best, and vary them.

Tune's own PBT draws from an unseeded generator, forgets its state in a kill, and cannot copy the
checkpoint of a trial that is a Ray Train run. So its rule is here, in generations that wait for
each other, which makes the outcome depend on the seed alone.
"""

import math
from collections.abc import Collection, Iterator
from random import Random
from typing import Any

from orchestrator.runs.records.search import Stage, Trial
from orchestrator.spec.root import Spec
from orchestrator.spec.tune import Choice, Distribution, Integer, Pbt, TuneSpec

_GENERATIONS = 5
_RESAMPLE_CHANCE = 0.25
_FACTORS = (0.8, 1.25)


class Population:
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
