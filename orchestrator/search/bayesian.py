"""Bayesian optimisation: ranks candidate samples by a Gaussian process of the trials so far."""

import math
from collections.abc import Collection, Iterable, Sequence
from random import Random
from typing import Any

import numpy as np

from orchestrator.runs.records.search import Trial
from orchestrator.search.gaussian_process import Array, GaussianProcess
from orchestrator.spec.space import Sample, lies_in_space
from orchestrator.spec.train import Metric
from orchestrator.spec.tune import Choice, Distribution, LogUniform, TuneSpec

_LEAST_SCORES = 4
# A fit's cost grows with the cube of the trials, so it sees the best and the latest.
_MOST_BEST, _MOST_LATEST = 25, 50
_LEADERS, _CANDIDATES_OF_A_KIND = 3, 150
_STEP, _CHANCE_OF_ANOTHER_CATEGORY = 0.2, 0.2
# A long search explores more, or it would stay with whatever suits the first rung.
_EARLY_DEVIATIONS, _LATE_DEVIATIONS, _EARLY_TRIALS = 2, 3, 16


def promising_samples(
    tune: TuneSpec, metric: Metric, trials: Collection[Trial], fixed: Sample, random: Random
) -> list[Sample]:
    """List samples by their upper confidence bound, or none while too few trials have a score."""
    gaps = gaps_to_the_best(trials, metric)
    scored = [each for each in trials if each.id in gaps]
    shown = sorted(scored, key=lambda each: gaps[each.id])[:_MOST_BEST] + scored[-_MOST_LATEST:]
    shown = [each for each in {t.id: t for t in shown}.values() if lies_in_space(each.params, tune)]
    if len(shown) < _LEAST_SCORES or math.isinf(gaps[shown[0].id]):
        return []
    model = GaussianProcess(
        _points(tune, (each.params for each in shown)),
        _scores(np.array([gaps[each.id] for each in shown])),
        [_is_categorical(each) for each in tune.space.values()],
    )
    unscored = (each for each in trials if each.status == "running" and each.id not in gaps)
    if under_way := [each.params for each in unscored if lies_in_space(each.params, tune)]:
        model.expect(_points(tune, under_way))

    candidates = []
    for _ in range(_CANDIDATES_OF_A_KIND):
        leader = random.choice(shown[:_LEADERS]).params
        nearby = {path: _near(each, leader[path], random) for path, each in tune.space.items()}
        anywhere = {path: each.draw(random) for path, each in tune.space.items()}
        candidates += [nearby | fixed, anywhere | fixed]
    mean, deviation = model.predict(_points(tune, candidates))
    deviations = _EARLY_DEVIATIONS if len(trials) <= _EARLY_TRIALS else _LATE_DEVIATIONS
    # Rounding lets equal candidates tie, however a machine's arithmetic sums them.
    bounds = (mean + deviations * deviation).round(6)
    return [candidates[index] for index in np.argsort(-bounds, kind="stable")]


def gaps_to_the_best(trials: Collection[Trial], metric: Metric) -> dict[int, float]:
    """Say how far each trial was behind the best one at its last rung, or at the end.

    So a trial is not marked down for having been stopped early. A failed one is infinitely far.
    """
    best: dict[float, float] = {}
    gaps, latest = {}, {}
    for trial in trials:
        standings = list(trial.standings)
        if trial.status == "finished" and (epoch := trial.history.best):
            standings.append((math.inf, epoch.objective(metric)))
        if trial.status == "failed" or not all(math.isfinite(each) for _, each in standings):
            gaps[trial.id] = math.inf
            continue
        for rung, objective in standings:
            best[rung] = max(objective, best.get(rung, objective))
            latest[trial.id] = rung, objective
    return gaps | {number: best[rung] - objective for number, (rung, objective) in latest.items()}


def _scores(gaps: Array) -> Array:
    """Take logarithms, or a few hopeless trials would hide the differences among the good ones."""
    gaps = np.minimum(gaps, 2 * gaps[np.isfinite(gaps)].max() or 1)
    scores = -np.log(gaps + (np.median(gaps) or gaps.mean() or 1))
    return np.asarray((scores - scores.mean()) / (scores.std() or 1))


def _is_categorical(distribution: Distribution) -> bool:
    return not all(type(each) in (int, float) for each in distribution.values)


def _ordered_options(distribution: Distribution) -> Sequence[Any] | None:
    is_of_numbers = isinstance(distribution, Choice) and not _is_categorical(distribution)
    return sorted(distribution.values) if is_of_numbers else distribution.options


def _points(tune: TuneSpec, samples: Iterable[Sample]) -> Array:
    space = tune.space.items()
    return np.array([[_position(each, sample[path]) for path, each in space] for sample in samples])


def _position(distribution: Distribution, value: Any) -> float:
    """Place a value between 0 and 1, where the distribution is even."""
    if options := _ordered_options(distribution):
        return (options.index(value) + 0.5) / len(options)
    low, high = distribution.values
    if isinstance(distribution, LogUniform):
        return math.log(value / low) / math.log(high / low)
    return float((value - low) / (high - low))


def _near(distribution: Distribution, value: Any, random: Random) -> Any:
    if _is_categorical(distribution):
        return distribution.draw(random) if random.random() < _CHANCE_OF_ANOTHER_CATEGORY else value
    # A step past either end is reflected there.
    position = abs(math.remainder(random.gauss(_position(distribution, value), _STEP), 2))
    if options := _ordered_options(distribution):
        return options[min(int(position * len(options)), len(options) - 1)]
    low, high = distribution.values
    if isinstance(distribution, LogUniform):
        return min(low * (high / low) ** position, high)
    return min(low + (high - low) * position, high)
