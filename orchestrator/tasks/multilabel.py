"""Classification with any number of tags for each image."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import ModelCard
from orchestrator.runs.records.training import Scores
from orchestrator.spec.train import Metric, TrainSpec
from orchestrator.tasks.base import Baseline, Batch, GatheredMetrics, Metrics, Task
from orchestrator.tasks.calibration import calibrated, calibration_error
from orchestrator.tasks.metrics import (
    MacroAverage,
    auc,
    average_precision,
    f1,
    with_intervals,
    with_metric,
)
from orchestrator.tasks.thresholds import EVEN_ODDS, best_threshold, operating_scores


class Multilabel(Task):
    """Binary cross-entropy for each tag, given the fraction of the images that have it.

    Without `thresholds`, an evaluation chooses those that suit its own images best. That is right
    only for validation data, so a stored model always passes its own, and its `card`.
    """

    def __init__(
        self,
        frequencies: Sequence[float],
        smoothing: float = 0,
        positive_weights: Sequence[float] | None = None,
        thresholds: Sequence[float] | None = None,
        card: ModelCard | None = None,
    ) -> None:
        self.card = card
        self.output_size, self.smoothing, self.thresholds = len(frequencies), smoothing, thresholds
        self.positive_weights = torch.tensor(positive_weights or [1.0] * self.output_size)
        self.penalty_scale = 1 / self.output_size  # The loss is a mean over the tags.
        prior = torch.tensor(frequencies, dtype=torch.float64)
        self.baseline = Baseline(float(F.binary_cross_entropy(prior, prior)), 0, math.log(2))

    def encode(self, labels: Tensor) -> Tensor:
        self.positive_weights = self.positive_weights.to(labels.device)
        return labels.float() * (1 - self.smoothing) + self.smoothing / 2

    def loss(
        self, logits: Tensor, batch: Batch, scale: Tensor | float
    ) -> tuple[Tensor, Tensor, int]:
        logits = logits.float()
        loss = _losses(logits, batch.targets, self.positive_weights).sum() * scale
        # The plain loss is the one recorded, so that it compares with the validation loss.
        return loss, _losses(logits.detach(), batch.labels.float()).sum(), 0

    def metrics(self, device: torch.device) -> Metrics:
        return GatheredMetrics(self._score, self.output_size, torch.uint8, device)

    def activation(self, outputs: Tensor) -> Tensor:
        if self.card and self.card.calibration:
            outputs = calibrated(outputs, self.card.calibration)
        return outputs.sigmoid()

    def decide(self, values: Tensor) -> Tensor:
        return values >= values.new_tensor(self.thresholds or EVEN_ODDS)

    def errors(self, values: Tensor, labels: Tensor) -> Tensor:
        return ((values - labels.float()).abs() * (self.decide(values) != labels)).sum(dim=1)

    def describe(self, label: Tensor, names: Sequence[str]) -> str:
        return ", ".join(names[index] for index in label.nonzero().flatten().tolist()) or "no tag"

    def _score(self, outputs: Tensor, labels: Tensor) -> Scores:
        """The ranking is judged by the logits, as the probabilities tie once they reach 1."""
        losses = _losses(outputs, labels.float()).double()
        truths, logits = labels.bool().numpy().T, outputs.numpy().T
        probabilities = self.activation(outputs).numpy().T
        thresholds = self.thresholds or list(map(best_threshold, truths, probabilities))
        answers = probabilities >= np.array(thresholds, np.float32)[:, None]
        # A tag that none of these images has is left out of every mean.
        f1s = (f1(*each) if each[0].any() else None for each in zip(truths, answers, strict=True))
        averages: dict[Metric, MacroAverage] = {
            "mean_average_precision": MacroAverage(map(average_precision, truths, logits)),
            "f1": MacroAverage(f1s),
            "auc": MacroAverage(map(auc, truths, logits)),
        }
        hits, images = (truths & answers).sum(axis=1), truths.sum(axis=1)
        scores = Scores(
            loss=float(losses.mean()),
            loss_std=float(losses.std(correction=0)),
            count=len(labels),
            **with_intervals({metric: each.mean() for metric, each in averages.items()}),
            baselines=_baselines(images[images > 0], len(labels)),
            per_output={
                "average_precision": averages["mean_average_precision"].values,
                "f1": averages["f1"].values,
                "precision": _ratios(hits, answers.sum(axis=1)),
                "recall": _ratios(hits, images),
                "threshold": list(thresholds),
                "images": images.tolist(),
            },
        )
        if self.card and (point := self.card.operating_point):
            index = self.card.classes.index(point.label)
            found = operating_scores(point, truths[index], answers[index])
            scores = scores.model_copy(update={"operating_point": found})
        if self.card and images.any():
            error = calibration_error(truths[images > 0].T, probabilities[images > 0].T)
            scores = with_metric(scores, "ece", *error)
        return scores


def positive_weights(train: TrainSpec, data: DataSummary) -> list[float]:
    """Return how much more each tag weighs where an image has it than where it does not."""
    if train.class_weights == "balanced":
        images = data.count("train")
        return [max(images - count, 1) / max(count, 1) for count in data.class_counts["train"]]
    return [(train.class_weights or {}).get(name, 1.0) for name in data.classes]


def _losses(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    each = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none")
    return each.mean(dim=1)


def _baselines(tagged: NDArray[np.int64], images: int) -> dict[Metric, float]:
    """Without the image, F1 is best if all images get all tags, and the ranking is by chance."""
    if not len(tagged):
        return {}
    # By luck, a random ranking has a higher average precision than the tag's frequency.
    luck = (1 / np.arange(1, images + 1)).mean()
    by_chance = luck + (1 - luck) * (tagged - 1) / max(images - 1, 1)
    return {
        "mean_average_precision": float(by_chance.mean()),
        "f1": float(np.mean(2 * tagged / (images + tagged))),
        "auc": 0.5,
    }


def _ratios(parts: Iterable[int], wholes: Iterable[int]) -> list[float | None]:
    return [part / whole if whole else None for part, whole in zip(parts, wholes, strict=True)]
