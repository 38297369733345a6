"""Computes F1, AUC, average precision and the errors of a regression, with their uncertainty.

Each score comes with every image's influence on it, which is the score's derivative by that image's
weight. The root of the sum of their squares is the standard error that a bootstrap would find
(the infinitesimal jackknife), at a cost that every epoch can afford. Influences also add up, so a
mean over tags allows for the fact that all tags are scored on the same images.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.runs.records.training import Scores
from orchestrator.runs.statistics import interval_around
from orchestrator.spec.train import Metric

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
_UNIFORM_VARIANCE = 1 / 12


class Measured(NamedTuple):
    """A score, and each image's influence on it."""

    value: float
    influences: Floats
    unseen_variance: float = 0
    """The variance that the influences miss, as a few images cannot show how much they differ."""


class MacroAverage:
    """The mean of one metric over the classes, tags or targets for which it is defined."""

    def __init__(self, scores: Iterable[Measured | None]) -> None:
        self.values: list[float | None] = []
        self.influences: Floats | float = 0
        self.unseen_variance = 0.0
        for score in scores:
            self.values.append(score.value if score else None)
            if score:
                self.influences = self.influences + score.influences
                self.unseen_variance += score.unseen_variance

    def mean(self) -> Measured | None:
        """Return the mean, or None if the metric is defined for no output."""
        if not (defined := [each for each in self.values if each is not None]):
            return None
        count, influences = len(defined), np.asarray(self.influences)
        return Measured(sum(defined) / count, influences / count, self.unseen_variance / count**2)


def with_intervals(scores: Mapping[Metric, Measured | None]) -> dict[str, Any]:
    """Return the fields `metrics` and `intervals` of a `Scores`, without the undefined scores."""
    metrics, intervals = {}, {}
    for metric, (value, influences, unseen) in ((m, each) for m, each in scores.items() if each):
        error = float(np.sqrt(np.square(influences).sum() + unseen))
        metrics[metric] = value
        intervals[metric] = interval_around(value, error, metric, len(influences))
    return {"metrics": metrics, "intervals": intervals}


def with_metric(
    scores: Scores, metric: Metric, value: float, interval: tuple[float, float]
) -> Scores:
    """Return the scores with one more metric, which brings its own interval."""
    metrics, intervals = scores.metrics | {metric: value}, scores.intervals | {metric: interval}
    return scores.model_copy(update={"metrics": metrics, "intervals": intervals})


def unseen_variance(*group_sizes: int) -> float:
    """Return the variance of one more image in each group, whose score may be anything from 0 to 1.

    A tag with one image would otherwise seem to be measured exactly. With many, this vanishes.
    """
    return sum(_UNIFORM_VARIANCE / size**2 for size in group_sizes if size)


def f1(truths: Flags, answers: Flags) -> Measured | None:
    """Return the harmonic mean of precision and recall, unless nothing is true or answered."""
    hits, either = 2.0 * (truths & answers), truths.astype(float) + answers
    if not (total := either.sum()):
        return None
    value = float(hits.sum() / total)
    return Measured(value, (hits - value * either) / total, unseen_variance(int(truths.sum())))


def auc(truths: Flags, scores: Floats) -> Measured | None:
    """Return the area under the ROC curve: the chance that a true image outscores a false one."""
    true, false = scores[truths], scores[~truths]
    if not (len(true) and len(false)):
        return None
    beaten, beating = _fraction_below(false, true), 1 - _fraction_below(true, false)
    value, influences = float(beaten.mean()), np.empty(len(truths))
    influences[truths] = (beaten - value) / len(true)
    influences[~truths] = (beating - value) / len(false)
    return Measured(value, influences, unseen_variance(len(true), len(false)))


def average_precision(truths: Flags, scores: Floats) -> Measured | None:
    """Return the mean of the precisions at each true image's score, as scikit-learn does."""
    if not len(true := np.sort(scores[truths])):
        return None
    answered = len(scores) - np.searchsorted(np.sort(scores), true)
    precisions = (len(true) - np.searchsorted(true, true)) / answered
    value = float(precisions.mean())
    # An image counts in the precision of every true image that scores no higher than it does.
    reached = np.searchsorted(true, scores, side="right")
    gains, costs = (np.append(0, each.cumsum()) for each in (1 / answered, precisions / answered))
    influences = truths * (precisions[reached - 1] - value + gains[reached]) - costs[reached]
    return Measured(value, influences / len(true), unseen_variance(len(true)))


def mae(true: Floats, predicted: Floats) -> Measured:
    """Return the mean absolute error."""
    return _mean(np.abs(predicted - true))


def rmse(true: Floats, predicted: Floats) -> Measured:
    """Return the root of the mean squared error."""
    square, influences, _ = _mean(np.square(predicted - true))
    return Measured(square**0.5, influences / (2 * square**0.5 or 1))


def r2(true: Floats, predicted: Floats) -> Measured | None:
    """Return the fraction of the variance that is explained, unless the values do not vary."""
    if true.min() == true.max():
        return None
    error, variance = _mean(np.square(predicted - true)), _mean(np.square(true - true.mean()))
    ratio = error.value / variance.value
    return Measured(1 - ratio, (ratio * variance.influences - error.influences) / variance.value)


def _mean(values: Floats) -> Measured:
    return Measured(mean := float(values.mean()), (values - mean) / len(values))


def _fraction_below(others: Floats, scores: Floats) -> Floats:
    """For each score, the fraction of the others that are lower. A tie counts as half."""
    others = np.sort(others)
    below, up_to = np.searchsorted(others, scores), np.searchsorted(others, scores, side="right")
    return (below + up_to) / (2 * len(others))
