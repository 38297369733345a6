"""The interface of a task, and the batches and metrics that it shares with the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from operator import add
from typing import NamedTuple

import torch
import torch.nn.functional as F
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
    """The images that got their class. Tags and numbers leave it at 0."""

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


class RowBuffer:
    """Collects a row for each image of an evaluation.

    The rows share one buffer, as a small tensor for each batch would fragment the heap, and memory
    would keep growing.
    """

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows, self.count = torch.zeros(0, width, dtype=dtype, device=device), 0

    def add(self, rows: Tensor) -> None:
        """Append one batch."""
        first, self.count = self.count, self.count + len(rows)
        if self.count > len(self.rows):
            self.rows = F.pad(self.rows, (0, 0, 0, self.count))
        self.rows[first : self.count] = rows

    def gathered(self, all_gather: Collective) -> Tensor:
        """Return the rows of all workers, on the CPU."""
        return all_gather(self.rows[: self.count].flatten()).cpu().view(-1, self.rows.shape[1])


class Metrics(ABC):
    """Accumulates the exact scores of one pass over a validation or test set."""

    @abstractmethod
    def update(self, outputs: Tensor, labels: Tensor) -> None:
        """Add one batch of the outputs of `Task.average`."""

    @abstractmethod
    def compute(self, all_reduce: Collective, all_gather: Collective) -> Scores:
        """Return the scores, using the two functions to sum or join the state of all workers."""


class GatheredMetrics(Metrics):
    """Keeps all outputs and labels, and has a function `score` them together on the CPU."""

    def __init__(
        self,
        score: Callable[[Tensor, Tensor], Scores],
        width: int,
        label_type: torch.dtype,
        device: torch.device,
    ) -> None:
        self.score = score
        self.outputs = RowBuffer(width, torch.float32, device)
        self.labels = RowBuffer(width, label_type, device)

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self.outputs.add(outputs)
        self.labels.add(labels)

    def compute(self, all_reduce: Collective, all_gather: Collective) -> Scores:
        return self.score(self.outputs.gathered(all_gather), self.labels.gathered(all_gather))


class Task(ABC):
    """All that depends on the kind of label: targets, loss, metrics and the output's meaning."""

    output_size: int
    baseline: Baseline
    has_accuracy = False
    penalty_scale = 1.0
    """The L2 penalty that restrains a linear head under this loss as 1 does under cross-entropy."""

    @abstractmethod
    def encode(self, labels: Tensor) -> Tensor:
        """Turn labels into training targets: a float row for each image, which mixup can blend."""

    @abstractmethod
    def loss(
        self, logits: Tensor, batch: Batch, scale: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor | int]:
        """Return the loss to minimise times `scale`, the loss to record, and the right answers.

        Each is a sum over the images. This must not wait for the device, as a graph captures it.
        """

    def average(self, logits: Sequence[Tensor]) -> Tensor:
        """Join what several networks, or several views of each image, give into one output."""
        return torch.stack(list(logits)).mean(dim=0)

    @abstractmethod
    def metrics(self, device: torch.device) -> Metrics:
        """Return an empty accumulator for one evaluation."""

    @abstractmethod
    def activation(self, outputs: Tensor) -> Tensor:
        """Turn the outputs of `average` into the values that a user is given."""

    @abstractmethod
    def decide(self, values: Tensor) -> Tensor:
        """Turn those values into answers, which have the form of labels."""

    @abstractmethod
    def errors(self, values: Tensor, labels: Tensor) -> Tensor:
        """Measure how wrong the values are for each image. A right answer gives 0."""

    @abstractmethod
    def describe(self, label: Tensor, names: Sequence[str]) -> str:
        """Put one label or answer into words, given the names of the outputs."""
