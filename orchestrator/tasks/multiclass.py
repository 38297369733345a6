"""Classification with exactly one class for each image."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import ModelCard
from orchestrator.runs.records.training import MAX_MATRIX_CLASSES, ClassCounts, Scores
from orchestrator.spec.train import TrainSpec
from orchestrator.tasks.base import Baseline, Batch, Collective, Metrics, RowBuffer, Task
from orchestrator.tasks.calibration import calibrated, calibration_error
from orchestrator.tasks.metrics import (
    MacroAverage,
    Measured,
    auc,
    unseen_variance,
    with_intervals,
    with_metric,
)
from orchestrator.tasks.thresholds import operating_scores

_MOST_CONFUSIONS = 1000
# AUC needs every image's score for every class, so with more classes it must be asked for.
_MOST_CLASSES_WITH_AUC = 100


class Multiclass(Task):
    """Cross-entropy with label smoothing and class weights, given the images in each class.

    A stored model passes its `card`, for its calibration and its operating point.
    """

    has_accuracy = True

    def __init__(
        self,
        class_counts: Sequence[int],
        smoothing: float = 0,
        weights: NDArray[np.float64] | None = None,
        *,
        needs_auc: bool = False,
        card: ModelCard | None = None,
    ) -> None:
        self.card, self.point = card, card.operating_point if card else None
        self.point_index = card.classes.index(self.point.label) if card and self.point else 0
        self.has_auc = needs_auc or len(class_counts) <= _MOST_CLASSES_WITH_AUC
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

    def average(self, logits: Sequence[Tensor]) -> Tensor:
        """Return the logarithms of the mean probabilities."""
        log_probs = torch.stack([each.log_softmax(dim=1) for each in logits])
        return log_probs.logsumexp(dim=0) - math.log(len(logits))

    def metrics(self, device: torch.device) -> Metrics:
        return _ConfusionMetrics(self, device)

    def activation(self, outputs: Tensor) -> Tensor:
        if self.card and self.card.calibration:
            return calibrated(outputs, self.card.calibration).softmax(dim=1)
        return outputs.exp()

    def decide(self, values: Tensor) -> Tensor:
        """A class with an operating point is the answer exactly when it reaches its threshold."""
        if self.point is None:
            return values.argmax(dim=1)
        is_own = torch.arange(self.output_size, device=values.device) == self.point_index
        best_other = values.masked_fill(is_own, -1).argmax(dim=1)
        is_reached = values[:, self.point_index] >= self.point.threshold
        return best_other.masked_fill(is_reached, self.point_index)

    def confidences(self, values: Tensor) -> Tensor:
        """Return the probability of each image's answer."""
        return values.gather(1, self.decide(values)[:, None])[:, 0]

    def errors(self, values: Tensor, labels: Tensor) -> Tensor:
        return self.confidences(values) * (self.decide(values) != labels)

    def describe(self, label: Tensor, names: Sequence[str]) -> str:
        return names[int(label)]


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

    def __init__(self, task: Multiclass, device: torch.device) -> None:
        self.task, self.classes = task, task.output_size
        # The sum of the losses, and the sum of their squares.
        self.sums = torch.zeros(2, dtype=torch.float64, device=device)
        # Each image's cell of the confusion matrix, counted row by row.
        self.cells = RowBuffer(1, torch.int64, device)
        self.outputs = RowBuffer(self.classes, torch.float32, device) if task.has_auc else None
        self.confidences = RowBuffer(1, torch.float32, device) if task.card else None

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        losses = F.nll_loss(outputs, labels, reduction="none").double()
        self.sums += torch.stack([losses.sum(), losses.square().sum()])
        if self.confidences:
            answers = self.task.decide(values := self.task.activation(outputs))
            self.confidences.add(values.gather(1, answers[:, None]))
        else:
            answers = outputs.argmax(dim=1)
        self.cells.add((labels.long() * self.classes + answers)[:, None])
        if self.outputs:
            self.outputs.add(outputs)

    def compute(self, all_reduce: Collective, all_gather: Collective) -> Scores:
        cells, classes = self.cells.gathered(all_gather)[:, 0], self.classes
        loss, mean_square = (each / len(cells) for each in all_reduce(self.sums).tolist())
        per_class = _count_per_class(cells, classes)
        recalls = torch.tensor(per_class.correct).double() / torch.tensor(per_class.images)
        matrix = None
        if classes <= MAX_MATRIX_CLASSES:
            matrix = cells.bincount(minlength=classes**2).view(classes, classes).tolist()
        truths, answers = np.divmod(cells.numpy(), classes)
        columns = self.outputs.gathered(all_gather).numpy().T if self.outputs else ()
        aucs = MacroAverage(auc(truths == index, each) for index, each in enumerate(columns))
        point, own = self.task.point, self.task.point_index
        at_point = operating_scores(point, truths == own, answers == own) if point else None
        scores = Scores(
            accuracy=sum(per_class.correct) / len(cells),
            balanced_accuracy=float(recalls.nanmean()),
            loss=loss,
            loss_std=math.sqrt(max(mean_square - loss * loss, 0)),
            count=len(cells),
            confusion=matrix,
            per_class=None if matrix else per_class,
            **with_intervals({"f1": _macro_f1(truths, answers, per_class), "auc": aucs.mean()}),
            operating_point=at_point,
        )
        if self.confidences is None:
            return scores
        confidences = self.confidences.gathered(all_gather).numpy()
        error = calibration_error((truths == answers)[:, None], confidences)
        return with_metric(scores, "ece", *error)


def _macro_f1(
    truths: NDArray[np.int64], answers: NDArray[np.int64], counts: ClassCounts
) -> Measured:
    """An image bears on only two classes, so this needs no row of all classes for each image."""
    totals = np.add(counts.images, counts.answers)
    classes, totals = np.count_nonzero(totals), totals.clip(min=1)
    scores = 2 * np.array(counts.correct) / totals
    influences = (2 * (truths == answers) - scores[truths]) / totals[truths]
    influences -= scores[answers] / totals[answers]
    unseen = unseen_variance(*counts.images) / classes**2
    return Measured(float(scores.sum() / classes), influences / classes, float(unseen))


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
