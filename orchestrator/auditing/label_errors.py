"""Scores how strongly each image's out-of-fold prediction contradicts its label."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.auditing.out_of_fold import predict_out_of_fold
from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import Indices, Labels
from orchestrator.data.sampling import random_bits, strata, stratified_folds
from orchestrator.spec.data import TaskName

SUSPECT = 0.5
"""A label with a higher score than this is reported."""

_FOLDS = 10
# A margin of 1, which is a full prediction of another class, then scores 0.98.
_STEEPNESS = 4
# A number is suspect if it is this many standard deviations of the errors from its prediction.
_DEVIATIONS = 3
# Errors below this fraction of the labels' standard deviation are never unusual.
_LEAST_DEVIATION = 0.05

Predict = Callable[[Tensor], Tensor]
"""Takes a row of targets for each image, and returns their out-of-fold predictions."""


class LabelScores(NamedTuple):
    """For each image, how suspect its label is from 0 to 1, and the label that is suggested."""

    scores: Tensor
    suggested: Tensor
    unchecked: list[int]
    """The classes or tags that lie in only one fold, so that no other fold could learn them."""


def score_labels(
    task: TaskName, features: Tensor, labels: Labels, groups: Indices, on_progress: OnProgress
) -> LabelScores:
    """Judge every label by the images outside its own group."""
    folds = stratified_folds(strata(labels), _FOLDS, groups, random_bits(len(labels), 0))
    predict = partial(predict_out_of_fold, features, folds=folds, on_progress=on_progress)
    given = torch.from_numpy(labels)
    if task == "regression":
        return _score_numbers(given, predict)
    flags = given if task == "multilabel" else given[:, None] == torch.arange(labels.max() + 1)
    spread = sum(flags[folds == fold].any(dim=0).long() for fold in np.unique(folds))
    is_unchecked = torch.as_tensor(spread == 1)
    score = _score_tags if task == "multilabel" else _score_classes
    margins, suggested = score(predict(flags.float()), given, is_unchecked)
    unchecked = is_unchecked.nonzero().flatten().tolist()
    return LabelScores(torch.sigmoid(_STEEPNESS * margins), suggested, unchecked)


def _score_classes(predictions: Tensor, labels: Tensor, unchecked: Tensor) -> tuple[Tensor, Tensor]:
    margins, others = _margins(predictions, labels.long())
    return margins.masked_fill(unchecked[labels], -torch.inf), others


def _score_tags(predictions: Tensor, flags: Tensor, unchecked: Tensor) -> tuple[Tensor, Tensor]:
    """Each tag is a choice between two classes, and an image is as suspect as its worst tag."""
    columns = [
        _margins(torch.stack([1 - predicted, predicted], dim=1), given.long())[0]
        for predicted, given in zip(predictions.T, flags.T, strict=True)
    ]
    margins = torch.stack(columns, dim=1).masked_fill(unchecked, -torch.inf)
    return margins.amax(dim=1), flags ^ (margins > 0)


def _margins(predictions: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return by how much the best other class beats each image's own, and which class that is.

    A rare or a hard class gets low predictions even where it is right, and all its images would be
    suspects. So each class is credited with what its mean prediction lacks of the best class's.
    """
    own = predictions.gather(1, labels[:, None])[:, 0]
    means = labels.bincount(own) / labels.bincount().clamp(min=1)
    best_other, others = predictions.scatter(1, labels[:, None], -torch.inf).max(dim=1)
    return best_other - own - (means.max() - means)[labels], others


def _score_numbers(values: Tensor, predict: Predict) -> LabelScores:
    # One value in a wrong unit would otherwise spoil the predictions of all similar images.
    low, high = torch.from_numpy(
        np.quantile(values.numpy(), [0.02, 0.98], axis=0, method="nearest")
    )
    reach = torch.where(high > low, high - low, torch.inf)
    clipped = values.clamp(low - reach, high + reach)
    mean, std = clipped.mean(dim=0), clipped.std(dim=0)
    std = torch.where(std > 0, std, 1)
    predictions = predict(((clipped - mean) / std).float()).double() * std + mean
    errors = (predictions - values).abs()
    # Nine tenths of normal errors are within 1.645 standard deviations, whatever the worst are.
    usual = torch.from_numpy(np.quantile(errors.numpy(), 0.9, axis=0)) / 1.645
    deviations = errors / usual.clamp(min=_LEAST_DEVIATION * std)
    worst, suggested = deviations.amax(dim=1), predictions.where(deviations > _DEVIATIONS, values)
    return LabelScores(worst / (worst + _DEVIATIONS), suggested, [])
