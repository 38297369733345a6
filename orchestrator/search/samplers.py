"""Draws the values of each new trial, from the seed and the trials on record alone."""

from collections.abc import Collection
from itertools import product
from random import Random

from orchestrator.runs.records.search import Trial
from orchestrator.spec.root import Spec
from orchestrator.spec.space import Sample, own_sample
from orchestrator.spec.tune import TuneSpec

# TPE needs some scores to learn from.
_RANDOM_TRIALS = 10
_REDRAWS, _REDRAWS_A_POINT = 1000, 50


class Sampler:
    """Goes through the grid, and draws the other values at random or by what it has learnt."""

    def __init__(self, spec: Spec, tune: TuneSpec, earlier: Collection[Trial]) -> None:
        self.spec, self.tune, self.own = spec, tune, own_sample(spec, tune)
        points = (dict(zip(tune.grid, each, strict=True)) for each in product(*tune.grid.values()))
        self.points = [each for each in points if not each or each != self.own] or [self.own]
        self.seen = {repr(trial.params) for trial in earlier}

    def propose(self, trial_id: int, trials: Collection[Trial]) -> Sample:
        """Return the values for a new trial. Trial 1 gets the spec's own."""
        sample = self.own if trial_id == 1 else self._unseen(trial_id, trials)
        self.seen.add(repr(sample))
        return sample

    def _unseen(self, trial_id: int, trials: Collection[Trial]) -> Sample:
        """Draw a sample, which repeats an earlier one only if others are hard to find."""
        space, random = self.tune.space, Random(f"{self.spec.seed}/{trial_id}")
        point = self.points[(trial_id - 2) % len(self.points)]
        for suggested in self._suggestions(trials, point, random):
            if repr(suggested) not in self.seen:
                return suggested
        for attempt in range(_REDRAWS):
            # Once a point of the grid has had all the other values, the next takes its turn.
            point = self.points[(trial_id - 2 + attempt // _REDRAWS_A_POINT) % len(self.points)]
            sample = {path: each.draw(random) for path, each in space.items()} | point
            if repr(sample) not in self.seen:
                break
        return sample

    def _suggestions(
        self, trials: Collection[Trial], point: Sample, random: Random
    ) -> list[Sample]:
        """Ask the searcher, if it learns. It is imported late, as SciPy and Optuna load slowly."""
        tune, metric = self.tune, self.spec.train.chosen_metric
        if len(tune.grid) == len(tune.space):
            return []
        if tune.searcher == "gp":
            from orchestrator.search.bayesian import promising_samples

            return promising_samples(tune, metric, trials, point, random)
        ended = sum(trial.status != "running" for trial in trials)
        if tune.searcher == "tpe" and ended >= _RANDOM_TRIALS:
            from orchestrator.search.optuna_study import next_sample

            return [next_sample(tune, metric, trials, point, random)]
        return []
