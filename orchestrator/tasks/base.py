"""The interface of a task, and the batches and metrics that it shares with the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import astuple, dataclass
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.runs.records.training import Scores

Collective = Callable[[Tensor], Tensor]


class Batch(NamedTuple):
    """One worker's part of a training batch, whose `total` counts the images of all workers."""

    images: Tensor
    labels: Tensor
    targets: Tensor
    """The labels after `Task.encode`, mixed wherever the images were."""
    total: int

    def split(self, parts: int) -> list["Batch"]:
        """Cut the batch into micro-batches, for gradient accumulation."""
        if parts == 1:
            return [self]
        pieces = (tensor.tensor_split(parts) for tensor in self[:3])
        return list(map(Batch, *pieces, [self.total] * parts))


@dataclass(frozen=True)
class RunningMetrics:
    """The training metrics of some images, kept as sums so that they can be added up."""

    images: int = 0
    loss_sum: float = 0.0
    correct: int = 0

    def __add__(self, other: "RunningMetrics") -> "RunningMetrics":
        return RunningMetrics(*map(add, astuple(self), astuple(other)))

    @property
    def loss(self) -> float:
        """The mean loss of an image."""
        return self.loss_sum / self.images

    @property
    def accuracy(self) -> float:
        """The fraction of the images that the model got right."""
        return self.correct / self.images


class Baseline(NamedTuple):
    """The scores of the best model that ignores the image, and the loss of all-zero logits."""

    loss: float
    accuracy: float
    untrained_loss: float


class Metrics(ABC):
    """Accumulates the exact scores of one pass over a validation or test set."""

    @abstractmethod
    def update(self, outputs: Tensor, labels: Tensor) -> None:
        """Add one batch of the outputs of a `AveragingClassifier`."""

    @abstractmethod
    def compute(self, all_reduce: Collective, all_gather: Collective) -> Scores:
        """Return the scores, using the two functions to sum or join the state of all workers."""


class Task(ABC):
    """All that depends on the kind of label: targets, loss, metrics and the output's meaning."""

    output_size: int
    baseline: Baseline

    @abstractmethod
    def encode(self, labels: Tensor) -> Tensor:
        """Turn labels into training targets: a float row for each image, which mixup can blend."""

    @abstractmethod
    def loss(
        self, logits: Tensor, batch: Batch, scale: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss to minimise times `scale`, the loss to record, and the right answers.

        Each is a sum over the images. This must not wait for the device, as a graph captures it.
        """

    @abstractmethod
    def metrics(self, device: torch.device) -> Metrics:
        """Return an empty accumulator for one evaluation."""

    @abstractmethod
    def activation(self, outputs: Tensor) -> Tensor:
        """Turn the outputs of a `AveragingClassifier` into the values that a user is given."""
