"""Records the scores, epochs, progress and diagnosis of one model in training."""

from collections.abc import Iterator
from typing import Literal

from orchestrator.runs.records.base import Record
from orchestrator.spec.train import Metric

# A confusion matrix grows with the square of the classes, so larger ones are not recorded.
MAX_MATRIX_CLASSES = 500
FindingKind = Literal["vanishing", "stuck", "diverged", "forgetting", "overfitting"]


class Finding(Record):
    """Something wrong with the training: what was `seen`, and `advice` on what to do."""

    kind: FindingKind
    is_fatal: bool
    seen: str
    epoch: int
    step: int
    """The number of optimizer steps since the run began."""
    layer: str | None = None
    path: str
    """The dotted path of the spec's value to change."""
    advice: str
    place: str | None = None
    """The file and line of that value, or of the section that should hold it."""

    @property
    def headline(self) -> str:
        """The finding and its advice in one line, for an error message."""
        what = {
            "vanishing": "the signal vanished through the layers",
            "stuck": "the network got stuck on one answer",
            "diverged": "training diverged",
            "forgetting": "unfreezing damaged the pretrained features",
            "overfitting": "the network overfits",
        }
        return f"{what[self.kind]} by step {self.step:,}; change {self.path}: {self.advice}"


def as_objective(value: float, metric: Metric) -> float:
    """Signs a metric's value so that more is better."""
    return -value if metric == "loss" else value


class ClassCounts(Record):
    """What is kept in place of a confusion matrix that would be too large."""

    images: list[int]
    """For each class, the images that truly belong to it."""
    answers: list[int]
    """For each class, how often the model predicted it."""
    correct: list[int]
    """For each class, how many of its images the model got right."""
    confusions: list[tuple[int, int, int]]
    """The commonest mistakes, each as the true class, the predicted class and the images."""


class Scores(Record):
    """How a model did on `count` images. Accuracies run from 0 to 1.

    It has a `confusion` matrix for up to 500 classes, and `per_class` counts for more. The methods
    work with either.
    """

    accuracy: float
    balanced_accuracy: float
    loss: float
    count: int
    confusion: list[list[int]] | None
    """Rows are the true classes, columns the predicted ones."""
    per_class: ClassCounts | None = None
    loss_std: float | None = None
    """The standard deviation of the images' losses. Earlier releases did not record it."""

    def objective(self, metric: Metric) -> float:
        """Returns a metric, signed so that more is better."""
        return as_objective(getattr(self, metric), metric)

    def images_per_class(self) -> list[int]:
        """Counts the images that truly belong to each class."""
        return self.per_class.images if self.per_class else list(map(sum, self.confusion or []))

    def answers_per_class(self) -> list[int]:
        """Counts how often the model predicted each class."""
        if self.per_class:
            return self.per_class.answers
        return list(map(sum, zip(*self.confusion or [], strict=True)))

    def correct_per_class(self) -> list[int]:
        """Counts the images of each class that the model got right."""
        if self.per_class:
            return self.per_class.correct
        return [row[index] for index, row in enumerate(self.confusion or [])]

    def mistakes(self) -> Iterator[tuple[int, int, int]]:
        """Yields the true class, the predicted class and the images of each recorded mistake."""
        if self.per_class:
            yield from self.per_class.confusions
        for truth, row in enumerate(self.confusion or []):
            for predicted, images in enumerate(row):
                if images and predicted != truth:
                    yield truth, predicted, images


class Epoch(Record):
    """The training and validation metrics of one epoch. Epochs are numbered from 1."""

    epoch: int
    seconds: float
    lr: float
    """The learning rate of the epoch's last step."""
    train_loss: float
    train_accuracy: float
    val_loss: float
    val_accuracy: float
    val_balanced_accuracy: float
    images: int | None = None
    """The images that it trained on. Earlier releases did not record it, and trained on all."""

    def objective(self, metric: Metric) -> float:
        """Returns a validation metric, signed so that more is better."""
        return as_objective(getattr(self, f"val_{metric}"), metric)

    def rank(self, metric: Metric) -> tuple[float, float]:
        """Returns a sort key, highest for the best epoch. Ties go to the lower loss."""
        return self.objective(metric), -self.val_loss


class History(Record):
    """The epochs so far, and the one whose weights are kept."""

    epochs: list[Epoch] = []
    best_epoch: int | None = None
    validation: Scores | None = None
    findings: list[Finding] = []
    uncaptured: str | None = None
    """Why a GPU's step could not be replayed as a graph."""
    ended_at_step: int | None = None
    """The updates in a schedule that `train.time` or `train.steps` ended with the latest epoch."""

    @property
    def best(self) -> Epoch | None:
        """The epoch whose weights are kept, or None before the first has ended."""
        return self.epochs[self.best_epoch - 1] if self.best_epoch else None

    def extended(self, epoch: Epoch, validation: Scores, metric: Metric) -> "History":
        """Returns a copy with one more epoch, which becomes the best if it ranks higher."""
        epochs = [*self.epochs, epoch]
        if self.best and self.best.rank(metric) >= epoch.rank(metric):
            return History(epochs=epochs, best_epoch=self.best_epoch, validation=self.validation)
        return History(epochs=epochs, best_epoch=epoch.epoch, validation=validation)


class Progress(Record):
    """Where training is inside an epoch."""

    epoch: int
    images: int
    images_per_second: float
    images_left: float | None = None
    """The work that is left in the run, counted in images at the present speed."""
