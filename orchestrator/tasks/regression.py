"""Regression of one or several numbers for each image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from orchestrator.runs.records.data import TargetScaling
from orchestrator.runs.records.training import Scores
from orchestrator.spec.train import Metric
from orchestrator.tasks.base import Baseline, Batch, GatheredMetrics, Metrics, Task
from orchestrator.tasks.metrics import MacroAverage, mae, r2, rmse, with_intervals

# The squared error curves about this many times as sharply as the cross-entropy of a good model.
_CURVATURE = 30


class Regression(Task):
    """The mean squared error of standardised targets, so that one recipe suits any unit."""

    def __init__(self, scaling: TargetScaling) -> None:
        self.scaling, self.output_size = scaling, len(scaling.mean)
        self.mean_and_std = torch.tensor([scaling.mean, scaling.std], dtype=torch.float64)
        self.penalty_scale = _CURVATURE / self.output_size
        self.baseline = Baseline(loss=1, accuracy=0, untrained_loss=1)

    def encode(self, labels: Tensor) -> Tensor:
        self.mean_and_std = self.mean_and_std.to(labels.device)
        return ((labels - self.mean_and_std[0]) / self.mean_and_std[1]).float()

    def loss(
        self, logits: Tensor, batch: Batch, scale: Tensor | float
    ) -> tuple[Tensor, Tensor, int]:
        loss = _losses(logits, batch.targets).sum() * scale
        # The loss against the unmixed labels is the one that compares with the validation loss.
        return loss, _losses(logits.detach(), self.encode(batch.labels)).sum(), 0

    def metrics(self, device: torch.device) -> Metrics:
        return GatheredMetrics(self._score, self.output_size, torch.float64, device)

    def activation(self, outputs: Tensor) -> Tensor:
        # A target such as a timestamp has more digits than float32 holds.
        mean_and_std = self.mean_and_std.to(outputs.device)
        return outputs.double() * mean_and_std[1] + mean_and_std[0]

    def decide(self, values: Tensor) -> Tensor:
        return values

    def errors(self, values: Tensor, labels: Tensor) -> Tensor:
        return _losses(self.encode(values), self.encode(labels))

    def describe(self, label: Tensor, names: Sequence[str]) -> str:
        return ", ".join(f"{value:.4g}" for value in label.tolist())

    def _score(self, outputs: Tensor, labels: Tensor) -> Scores:
        true, predicted = labels.numpy().T, self.activation(outputs).numpy().T
        losses = np.square((predicted - true).T / self.scaling.std).mean(axis=1)
        averages: dict[Metric, MacroAverage] = {
            "r2": MacroAverage(map(r2, true, predicted)),
            "mae": MacroAverage(map(mae, true, predicted)),
            "rmse": MacroAverage(map(rmse, true, predicted)),
        }
        # Of all constant answers, the median has the lowest MAE, and the mean the lowest RMSE.
        deviations = np.abs(true - np.median(true, axis=1, keepdims=True))
        return Scores(
            loss=float(losses.mean()),
            loss_std=float(losses.std()),
            count=len(labels),
            **with_intervals({metric: each.mean() for metric, each in averages.items()}),
            baselines={"r2": 0, "mae": deviations.mean(), "rmse": true.std(axis=1).mean()},
            per_output={metric: each.values for metric, each in averages.items()},
        )


def _losses(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs.float() - targets).square().mean(dim=1)
