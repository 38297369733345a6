"""Computes the scores of each class, and confidence intervals."""

import heapq
import math
from typing import NamedTuple

from orchestrator.runs.records.training import Scores, as_objective
from orchestrator.spec.train import LOWER_IS_BETTER, Metric

Z_95 = 1.96
# A recall is poor this far below the accuracy, and classes are imbalanced from this ratio on.
_POOR_RECALL_GAP, _IMBALANCE = 0.1, 3


class ClassScore(NamedTuple):
    """One class's precision and recall. Each is None if it would divide by zero."""

    name: str
    precision: float | None
    recall: float | None
    images: int


def class_scores(scores: Scores, classes: list[str]) -> list[ClassScore]:
    """Computes the precision and the recall of each class."""
    counts = scores.correct_per_class(), scores.answers_per_class(), scores.images_per_class()
    return [
        ClassScore(name, _ratio(correct, predicted), _ratio(correct, images), images)
        for name, correct, predicted, images in zip(classes, *counts, strict=True)
    ]


def weakest_first(scores: list[ClassScore]) -> list[ClassScore]:
    """Sorts classes by rising recall. Those without images come last."""
    return sorted(scores, key=lambda each: 2 if each.recall is None else each.recall)


def telling_classes(scores: Scores) -> list[int]:
    """Returns the classes whose recall the accuracy may hide: both of two, or else the weakest."""
    images, correct = scores.images_per_class(), scores.correct_per_class()
    recalls = {index: correct[index] / count for index, count in enumerate(images) if count}
    weakest = sorted(recalls, key=recalls.__getitem__)
    if len(images) == 2:
        return weakest
    is_imbalanced = max(images) >= _IMBALANCE * min(filter(None, images))
    is_poor = recalls[weakest[0]] < (scores.accuracy or 0) - _POOR_RECALL_GAP
    return weakest[:1] if is_imbalanced or is_poor else []


def commonest_confusions(scores: Scores, names: list[str], most: int) -> list[tuple[str, str, int]]:
    """Returns the commonest mistakes, each as the true class, the predicted one and the images."""
    commonest = heapq.nlargest(most, scores.mistakes(), key=lambda mistake: mistake[2])
    return [(names[truth], names[predicted], images) for truth, predicted, images in commonest]


def interval(scores: Scores, metric: Metric = "accuracy") -> tuple[float, float] | None:
    """Gives the 95% interval for a metric, or None if what it needs was not recorded."""
    if (value := scores.value(metric)) is None or metric in scores.intervals:
        return scores.intervals.get(metric)
    if metric == "accuracy":
        return _wilson_interval(value, scores.count)
    if metric == "balanced_accuracy":
        # Every class weighs the same, so a small one adds much noise. This is Kish's effective
        # sample size, which is the number of images if the classes are equally large.
        sizes = [images for images in scores.images_per_class() if images]
        return _wilson_interval(value, len(sizes) ** 2 / sum(1 / images for images in sizes))
    if scores.loss_std is None:
        return None
    margin = Z_95 * scores.loss_std / math.sqrt(scores.count)
    return value - margin, value + margin


def interval_around(
    value: float, standard_error: float, metric: Metric, images: int
) -> tuple[float, float]:
    """Gives the 95% interval for a metric that was measured on so many images."""
    margin = Z_95 * standard_error
    if metric == "r2":
        # The unexplained fraction is a ratio of variances, whose logarithm is closer to normal.
        low, high = _interval_of_a_positive(1 - value, margin)
        return 1 - high, 1 - low
    if metric in LOWER_IS_BETTER:
        return _interval_of_a_positive(value, margin)
    # A perfect score has no standard error, and is still no surer than its images allow.
    variance = value * (1 - value)
    return _wilson_interval(
        value, variance / standard_error**2 if variance * margin > 0 else images
    )


def proportion_interval(part: int, whole: int) -> tuple[float, float] | None:
    """Gives the 95% interval for a recall or a precision, or None if it counts no images."""
    return _wilson_interval(part / whole, whole) if whole else None


def standard_error(scores: Scores, metric: Metric) -> float | None:
    """Gives the standard error that the interval of one of `Scores.metrics` amounts to."""
    bounds = scores.intervals.get(metric)
    return (bounds[1] - bounds[0]) / (2 * Z_95) if bounds else None


def is_within_noise(better: Scores, worse: Scores, metric: Metric = "accuracy") -> bool | None:
    """Tells whether the 95% interval for the gap holds zero, or gives None if that is unknown.

    The two scores' own intervals are combined as in Newcombe's method.
    """
    first, second = interval(better, metric), interval(worse, metric)
    if first is None or second is None:
        return None
    high, low = better.objective(metric), worse.objective(metric)
    lowest = min(as_objective(each, metric) for each in first)
    highest = max(as_objective(each, metric) for each in second)
    return high - low <= math.hypot(high - lowest, highest - low)


def _interval_of_a_positive(value: float, margin: float) -> tuple[float, float]:
    factor = math.exp(margin / value) if value > 0 else 1
    return value / factor, value * factor


def _wilson_interval(fraction: float, images: float) -> tuple[float, float]:
    """Gives Wilson's interval, which unlike the normal one holds near 100% and for few images."""
    pull = Z_95**2 / images
    margin = math.sqrt(pull * fraction * (1 - fraction) + pull**2 / 4)
    centre = fraction + pull / 2
    return max(0, (centre - margin) / (1 + pull)), min(1, (centre + margin) / (1 + pull))


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
