"""What the network is trained to answer for an image of each class."""

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import SpecError
from orchestrator.runs.records.data import DataSummary
from orchestrator.spec.base import suggest
from orchestrator.spec.train import TrainSpec


def target_table(train: TrainSpec, data: DataSummary) -> NDArray[np.float32]:
    """One row a class: its smoothed label, times the weight of its images in the loss."""
    classes, smoothing = len(data.classes), train.label_smoothing
    weights, table = class_weights(train, data), np.empty((classes, classes), np.float32)
    table[:] = smoothing / classes * weights[:, np.newaxis]
    np.fill_diagonal(table, (1 - smoothing + smoothing / classes) * weights)
    return table


def class_weights(train: TrainSpec, data: DataSummary) -> NDArray[np.float64]:
    """Their mean over the training images is 1, so they do not change the rate."""
    counts = np.array(data.class_counts["train"], np.float64)
    if train.class_weights == "balanced":
        weights = 1 / np.maximum(counts, 1)
    else:
        named = train.class_weights or {}
        if unknown := min(named.keys() - data.classes, default=None):
            hint = suggest(unknown, data.classes)
            raise SpecError(f"train.class_weights.{unknown}", f"the data has no such class; {hint}")
        weights = np.array([named.get(name, 1.0) for name in data.classes])
    return np.asarray(weights * counts.sum() / (weights @ counts))
