"""Tells whether a gap between two specs is more than noise, from paired differences.

Two models that see the same images tend to fail on the same ones, and a hard fold is hard for
both. Subtracting their scores pair by pair removes that shared noise.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from orchestrator.runs.records.base import Record
from orchestrator.runs.records.training import Scores
from orchestrator.runs.statistics import Z_95, interval
from orchestrator.spec.train import Metric


@dataclass(frozen=True)
class Observation:
    """One run's validation scores, with what is needed to pair it with another run."""

    scores: Scores
    seed: int
    split: Hashable
    """Runs with the same value were validated on the same images."""
    training_images: int
    mistakes: Sequence[int] | None
    """The positions of the validation images that it got wrong, if those were recorded."""


class Gap(Record):
    """How far a spec is behind the best one on validation data, in the comparison's metric."""

    size: float
    interval: tuple[float, float]
    """The 95% interval of `size`."""
    pairs: int
    paired_by: str
    """This is `folds`, `seeds` or `images`."""
    is_real: bool
    """Whether the interval leaves out zero."""


def paired_gap(
    best: Sequence[Observation], other: Sequence[Observation], metric: Metric
) -> Gap | None:
    """Measures the gap on the splits that both specs have, or gives None if that is impossible."""
    splits = _pairs(best, other, lambda each: each.split)
    if len(splits) > 1:
        return _gap_over_folds(splits, metric)
    return _gap_on_one_split(*splits[0], metric) if splits else None


_Pair = tuple[list[Observation], list[Observation]]


def _pairs(
    first: Sequence[Observation],
    second: Sequence[Observation],
    key: Callable[[Observation], Hashable],
) -> list[_Pair]:
    found = defaultdict[Hashable, _Pair](lambda: ([], []))
    for side, runs in enumerate((first, second)):
        for run in runs:
            found[key(run)][side].append(run)
    return [pair for pair in found.values() if all(pair)]


def _difference(pair: _Pair, metric: Metric) -> float:
    ours, theirs = (fmean(run.scores.objective(metric) for run in side) for side in pair)
    return ours - theirs


def _gap_over_folds(folds: list[_Pair], metric: Metric) -> Gap:
    """This is a paired t-test with Nadeau and Bengio's correction for the folds' overlap."""
    differences, runs = [_difference(each, metric) for each in folds], [f[0][0] for f in folds]
    overlap = fmean(run.scores.count / run.training_images for run in runs)
    between_folds = variance(differences) * (1 / len(folds) + overlap)
    margin = _t_95(len(folds) - 1) * math.sqrt(between_folds)
    # A few folds can agree by chance, but no gap is surer than its images allow.
    of_images = [_exact_variance_of_images(*each, metric) or 0 for each in folds]
    margin = max(margin, Z_95 * math.sqrt(sum(of_images)) / len(folds))
    return _gap(fmean(differences), margin, len(folds), "folds")


def _gap_on_one_split(
    best: list[Observation], other: list[Observation], metric: Metric
) -> Gap | None:
    """Both the seeds and the choice of validation images are luck, so their variances add up."""
    of_images = _exact_variance_of_images(best, other, metric)
    if of_images is None:
        # Without each image's result the two scores count as independent, which is cautious.
        bounds = [interval(side[0].scores, metric) for side in (best, other)]
        if None in bounds:
            return None
        of_images = sum(((each[1] - each[0]) / (2 * Z_95)) ** 2 for each in bounds if each)
    margin = Z_95 * math.sqrt(of_images)
    seeds = _pairs(best, other, lambda each: each.seed)
    if len(seeds) < 2:
        scores = [[run.scores.objective(metric) for run in side] for side in (best, other)]
        of_seeds = [_margin_of_mean(each) for each in scores if len(each) > 1]
        size, images = _difference((best, other), metric), best[0].scores.count
        return _gap(size, math.hypot(margin, *of_seeds), images, "images")
    differences = [_difference(each, metric) for each in seeds]
    margin = math.hypot(margin, _margin_of_mean(differences))
    return _gap(fmean(differences), margin, len(seeds), "seeds")


def _exact_variance_of_images(
    best: list[Observation], other: list[Observation], metric: Metric
) -> float | None:
    """Returns how a gap in accuracy would vary with the images, as in McNemar's test."""
    if metric != "accuracy" or any(run.mistakes is None for run in (*best, *other)):
        return None
    ours, theirs = (
        Counter(image for run in side for image in run.mistakes or ()) for side in (best, other)
    )
    gaps = (ours[image] / len(best) - theirs[image] / len(other) for image in {*ours, *theirs})
    # The one image more keeps a gap of a few images, all in one direction, from counting as real.
    return (1 + sum(gap**2 for gap in gaps)) / best[0].scores.count ** 2


def _margin_of_mean(values: list[float]) -> float:
    return _t_95(len(values) - 1) * math.sqrt(variance(values) / len(values))


def _t_95(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # Other commands start without SciPy.

    return float(stdtrit(degrees_of_freedom, 0.975))


def _gap(size: float, margin: float, pairs: int, paired_by: str) -> Gap:
    bounds, is_real = (size - margin, size + margin), abs(size) > margin
    return Gap(size=size, interval=bounds, pairs=pairs, paired_by=paired_by, is_real=is_real)
