"""Classification with exactly one class for each image."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.training import MAX_MATRIX_CLASSES, ClassCounts, Scores
from orchestrator.spec.train import TrainSpec
from orchestrator.tasks.base import Baseline, Batch, Collective, Metrics, Task

_MOST_CONFUSIONS = 1000


class Multiclass(Task):
    """Cross-entropy with label smoothing and class weights, given the images in each class."""

    def __init__(
        self,
        class_counts: Sequence[int],
        smoothing: float = 0,
        weights: NDArray[np.float64] | None = None,
    ) -> None:
        classes = self.output_size = len(class_counts)
        weights = np.ones(classes) if weights is None else weights
        # An image's target has the first value in all other classes, and the second in its own.
        values = np.outer(weights, [smoothing / classes, 1 - smoothing + smoothing / classes])
        self.target_values = torch.from_numpy(values).float()
        prior = np.array([count for count in class_counts if count]) / sum(class_counts)
        entropy = float(-prior @ np.log(prior))
        self.baseline = Baseline(entropy, float(prior.max()), math.log(classes))

    def encode(self, labels: Tensor) -> Tensor:
        self.target_values = self.target_values.to(labels.device)
        values = self.target_values[labels]
        targets = values[:, :1].repeat(1, self.output_size)
        return targets.scatter_(1, labels.long()[:, None], values[:, 1:])

    def loss(
        self, logits: Tensor, batch: Batch, scale: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_probs = F.log_softmax(logits, dim=1, dtype=torch.float32)
        loss = (log_probs * batch.targets).sum() * -scale
        # The plain loss is the one recorded, so that it compares with the validation loss.
        plain_loss = F.nll_loss(log_probs.detach(), batch.labels, reduction="sum")
        return loss, plain_loss, (logits.argmax(dim=1) == batch.labels).sum()

    def metrics(self, device: torch.device) -> Metrics:
        return _ConfusionMetrics(self.output_size, device)

    def activation(self, outputs: Tensor) -> Tensor:
        return outputs.exp()


def class_weights(train: TrainSpec, data: DataSummary) -> NDArray[np.float64]:
    """Return each class's weight. They average 1 over the images, to leave the step size alone."""
    counts = np.array(data.class_counts["train"], np.float64)
    if train.class_weights == "balanced":
        weights = 1 / np.maximum(counts, 1)
    else:
        weights = np.array([(train.class_weights or {}).get(name, 1.0) for name in data.classes])
    return np.asarray(weights * counts.sum() / (weights @ counts))


class _ConfusionMetrics(Metrics):
    """Its time and memory grow with the images and with the classes, but not with their square."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self.classes, self.count = classes, 0
        # The sum of the losses, and the sum of their squares.
        self.sums = torch.zeros(2, dtype=torch.float64, device=device)
        # Each image's cell of the confusion matrix, counted row by row. They share one buffer, as
        # a small tensor for each batch would fragment the heap, and memory would keep growing.
        self.cells = torch.zeros(0, dtype=torch.int64, device=device)

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        losses = F.nll_loss(outputs, labels, reduction="none").double()
        self.sums += torch.stack([losses.sum(), losses.square().sum()])
        first, self.count = self.count, self.count + len(labels)
        if self.count > len(self.cells):
            self.cells = F.pad(self.cells, (0, self.count))
        self.cells[first : self.count] = labels.long() * self.classes + outputs.argmax(dim=1)

    def compute(self, all_reduce: Collective, all_gather: Collective) -> Scores:
        cells, classes = all_gather(self.cells[: self.count]).cpu(), self.classes
        loss, mean_square = (each / len(cells) for each in all_reduce(self.sums).tolist())
        per_class = _count_per_class(cells, classes)
        recalls = torch.tensor(per_class.correct).double() / torch.tensor(per_class.images)
        matrix = None
        if classes <= MAX_MATRIX_CLASSES:
            matrix = cells.bincount(minlength=classes**2).view(classes, classes).tolist()
        return Scores(
            accuracy=sum(per_class.correct) / len(cells),
            balanced_accuracy=float(recalls.nanmean()),
            loss=loss,
            loss_std=math.sqrt(max(mean_square - loss * loss, 0)),
            count=len(cells),
            confusion=matrix,
            per_class=None if matrix else per_class,
        )


def _count_per_class(cells: Tensor, classes: int) -> ClassCounts:
    truths, answers = cells // classes, cells % classes
    wrong_cells, images = cells[truths != answers].unique(return_counts=True)
    commonest = images.argsort(descending=True, stable=True)[:_MOST_CONFUSIONS]
    confusions = zip(wrong_cells[commonest].tolist(), images[commonest].tolist(), strict=True)
    return ClassCounts(
        images=truths.bincount(minlength=classes).tolist(),
        answers=answers.bincount(minlength=classes).tolist(),
        correct=truths[truths == answers].bincount(minlength=classes).tolist(),
        confusions=[(cell // classes, cell % classes, count) for cell, count in confusions],
    )
