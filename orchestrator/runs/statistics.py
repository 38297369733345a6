"""What scores say of each class, and how far a score can be trusted."""

import heapq
import math
from typing import NamedTuple

from orchestrator.runs.records.training import Scores
from orchestrator.spec.train import Metric

_Z = 1.96  # For 95%.


class ClassScore(NamedTuple):
    name: str
    precision: float | None
    """None if the class was never answered."""
    recall: float | None
    images: int


class Confusion(NamedTuple):
    truth: str
    answer: str
    images: int


def class_scores(scores: Scores, classes: list[str]) -> list[ClassScore]:
    counts = scores.correct_per_class(), scores.answers_per_class(), scores.images_per_class()
    return [
        ClassScore(name, _share(correct, answers), _share(correct, images), images)
        for name, correct, answers, images in zip(classes, *counts, strict=True)
    ]


def weakest_first(scores: list[ClassScore]) -> list[ClassScore]:
    return sorted(scores, key=lambda each: 2 if each.recall is None else each.recall)


def commonest_confusions(scores: Scores, classes: list[str], most: int) -> list[Confusion]:
    commonest = heapq.nlargest(most, scores.mistakes(), key=lambda mistake: mistake[2])
    return [Confusion(classes[truth], classes[answer], n) for truth, answer, n in commonest]


def interval(scores: Scores) -> tuple[float, float]:
    """Gives the 95% interval for the accuracy."""
    return _wilson_interval(scores.accuracy, scores.count)


def is_within_noise(better: Scores, worse: Scores, metric: Metric = "accuracy") -> bool | None:
    """Tells whether the 95% interval for the gap holds zero, or gives None if that is unknown.

    The two scores' own intervals are combined as in Newcombe's method.
    """
    first, second = _merit_interval(better, metric), _merit_interval(worse, metric)
    if first is None or second is None:
        return None
    high, low = better.objective(metric), worse.objective(metric)
    return high - low <= math.hypot(high - first[0], second[1] - low)


def _merit_interval(scores: Scores, metric: Metric) -> tuple[float, float] | None:
    """Gives the 95% interval for a metric, signed so that more is better."""
    if metric == "accuracy":
        return interval(scores)
    if metric == "balanced_accuracy":
        # Every class weighs the same, so a small one adds much noise. This is Kish's effective
        # sample size, which is the number of images if the classes are equally large.
        sizes = [images for images in scores.images_per_class() if images]
        effective = len(sizes) ** 2 / sum(1 / images for images in sizes)
        return _wilson_interval(scores.balanced_accuracy, effective)
    if scores.loss_std is None:
        return None
    reach = _Z * scores.loss_std / math.sqrt(scores.count)
    return -scores.loss - reach, -scores.loss + reach


def _wilson_interval(share: float, images: float) -> tuple[float, float]:
    """Unlike the normal interval, Wilson's also holds near 100% and for few images."""
    pull = _Z**2 / images
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    centre = share + pull / 2
    return max(0, (centre - reach) / (1 + pull)), min(1, (centre + reach) / (1 + pull))


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
