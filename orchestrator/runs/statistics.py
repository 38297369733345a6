"""What a confusion matrix says of each class, and how far a score can be trusted."""

import math
from typing import NamedTuple

from orchestrator.runs.records.training import Scores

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
    answered, rows = list(map(sum, zip(*scores.confusion, strict=True))), scores.confusion
    return [
        ClassScore(
            name, _share(row[index], answered[index]), _share(row[index], sum(row)), sum(row)
        )
        for index, (name, row) in enumerate(zip(classes, rows, strict=True))
    ]


def weakest_first(scores: list[ClassScore]) -> list[ClassScore]:
    return sorted(scores, key=lambda each: 2 if each.recall is None else each.recall)


def commonest_confusions(scores: Scores, classes: list[str], most: int) -> list[Confusion]:
    found = (
        Confusion(classes[truth], classes[answer], images)
        for truth, row in enumerate(scores.confusion)
        for answer, images in enumerate(row)
        if images and truth != answer
    )
    return sorted(found, key=lambda each: -each.images)[:most]


def interval(scores: Scores) -> tuple[float, float]:
    """Wilson's 95% interval for the accuracy, which also holds near 100% and for few images."""
    share, pull = scores.accuracy, _Z**2 / scores.count
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    centre = share + pull / 2
    return max(0, (centre - reach) / (1 + pull)), min(1, (centre + reach) / (1 + pull))


def is_within_noise(better: Scores, worse: Scores) -> bool:
    """Whether Newcombe's 95% interval for the gap holds zero."""
    reach = math.hypot(better.accuracy - interval(better)[0], interval(worse)[1] - worse.accuracy)
    return better.accuracy - worse.accuracy <= reach


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
