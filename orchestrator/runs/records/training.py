"""The scores, epochs and progress of one model in training."""

from orchestrator.runs.records.base import Record
from orchestrator.runs.records.diagnosis import Finding
from orchestrator.spec.train import Metric


def as_merit(value: float, metric: Metric) -> float:
    return -value if metric == "loss" else value


class Scores(Record):
    accuracy: float
    balanced_accuracy: float
    loss: float
    count: int
    confusion: list[list[int]]
    """Rows are the true classes, columns the predicted ones."""

    def merit(self, metric: Metric) -> float:
        return as_merit(getattr(self, metric), metric)

    def images_per_class(self) -> list[int]:
        """Counts the images that truly belong to each class."""
        return list(map(sum, self.confusion))

    def answers_per_class(self) -> list[int]:
        """Counts how often the model predicted each class."""
        return list(map(sum, zip(*self.confusion, strict=True)))


class Epoch(Record):
    epoch: int
    seconds: float
    lr: float
    """The rate of the epoch's last step."""
    train_loss: float
    train_accuracy: float
    val_loss: float
    val_accuracy: float
    val_balanced_accuracy: float

    def merit(self, metric: Metric) -> float:
        """The validation metric, signed so that more is better."""
        return as_merit(getattr(self, f"val_{metric}"), metric)

    def rank(self, metric: Metric) -> tuple[float, float]:
        """Ties, which are common on a small validation set, go to the lower loss."""
        return self.merit(metric), -self.val_loss


class History(Record):
    """The epochs so far, and the one whose weights are kept."""

    epochs: list[Epoch] = []
    best_epoch: int | None = None
    validation: Scores | None = None
    findings: list[Finding] = []
    uncaptured: str | None = None
    """Why a GPU's step could not be replayed as a graph."""

    @property
    def best(self) -> Epoch | None:
        return self.epochs[self.best_epoch - 1] if self.best_epoch else None

    def extended(self, epoch: Epoch, validation: Scores, metric: Metric) -> "History":
        epochs = [*self.epochs, epoch]
        if self.best and self.best.rank(metric) >= epoch.rank(metric):
            return History(epochs=epochs, best_epoch=self.best_epoch, validation=self.validation)
        return History(epochs=epochs, best_epoch=epoch.epoch, validation=validation)


class Progress(Record):
    """Where training is inside an epoch."""

    epoch: int
    images: int
    images_per_second: float
