"""Turns the arrays that a model gives into the predictions that a user gets, without PyTorch."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.runs.predictions import (
    AnyPrediction,
    ClassProbability,
    Prediction,
    TagPrediction,
    ValuePrediction,
)
from orchestrator.runs.records.run import ModelCard


class Answers(NamedTuple):
    """What a model gives for a batch of images."""

    values: NDArray[Any]
    """The calibrated probabilities, or a regression's numbers."""
    labels: NDArray[Any]
    """What `Task.decide` makes of the values: a class's index, or a flag for each tag."""
    unfamiliar: NDArray[np.bool_]


def as_predictions(
    card: ModelCard, paths: Sequence[str], answers: Answers, top: int
) -> list[AnyPrediction]:
    """Return a prediction for each image. Only a model with classes makes use of `top`."""
    match card.task:
        case "multiclass":
            return list(_classes(card.classes, paths, answers, top))
        case "multilabel":
            return list(_tags(card.classes, paths, answers))
        case "regression":
            return list(_numbers(card.classes, paths, answers))


def _classes(
    names: Sequence[str], paths: Sequence[str], answers: Answers, top: int
) -> Iterator[Prediction]:
    best = answers.labels[:, None]
    if top > 1:
        # With an operating point, the label need not be the likeliest class, but it comes first.
        ranks = -answers.values
        np.put_along_axis(ranks, best, -np.inf, axis=1)
        best = ranks.argsort(axis=1, kind="stable")[:, :top]
    columns = best, np.take_along_axis(answers.values, best, axis=1), answers.unfamiliar
    for path, indices, confidences, unfamiliar in _rows(paths, columns):
        likeliest = list(map(ClassProbability, (names[each] for each in indices), confidences))
        yield Prediction(path, *likeliest[0], likeliest, unfamiliar)


def _tags(names: Sequence[str], paths: Sequence[str], answers: Answers) -> Iterator[TagPrediction]:
    for path, values, flags, unfamiliar in _rows(paths, answers):
        confidences = dict(zip(names, values, strict=True))
        tags = sorted(compress(names, flags), key=confidences.__getitem__, reverse=True)
        yield TagPrediction(path, tags, confidences, unfamiliar)


def _numbers(
    names: Sequence[str], paths: Sequence[str], answers: Answers
) -> Iterator[ValuePrediction]:
    for path, values, _, unfamiliar in _rows(paths, answers):
        value = dict(zip(names, values, strict=True)) if len(values) > 1 else values[0]
        yield ValuePrediction(path, value, unfamiliar)


def _rows(paths: Sequence[str], columns: Sequence[NDArray[Any]]) -> Iterator[tuple[Any, ...]]:
    return zip(paths, *(each.tolist() for each in columns), strict=True)
