"""Records the scores, epochs, progress and diagnosis of one model in training."""

from collections.abc import Iterator
from typing import Literal, cast

from orchestrator.runs.records.base import Record
from orchestrator.spec.train import LOWER_IS_BETTER, Metric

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


def as_objective(value: float | None, metric: Metric) -> float:
    """Signs a metric's value so that more is better.

    Labels that leave a metric undefined do so for every model, so all tie, and the loss decides.
    """
    return (-1 if metric in LOWER_IS_BETTER else 1) * (value or 0.0)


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


class Calibration(Record):
    """What the logits are multiplied by, and then shifted by, before they become probabilities.

    Classes share one scale, which is the inverse of their temperature. Each tag has its own.
    """

    scales: list[float]
    shifts: list[float] = [0.0]


class Threshold(Record):
    """The probability from which an image gets the class or tag that has the operating point."""

    label: str
    threshold: float


class OperatingScores(Threshold):
    """The recall and precision at that threshold, with 95% intervals. None stands for 0 of 0."""

    images: int
    """The images that truly have the label."""
    answers: int
    """How often the model gave the label."""
    correct: int
    recall: float | None
    precision: float | None
    recall_interval: tuple[float, float] | None
    precision_interval: tuple[float, float] | None


class Scores(Record):
    """How a model did on `count` images. Accuracies run from 0 to 1, and only classes have them.

    Classes have a `confusion` matrix if there are up to 500, and else `per_class` counts. The
    methods work with either. Tags and numbers have their own scores in `per_output`.
    """

    accuracy: float | None = None
    balanced_accuracy: float | None = None
    loss: float
    """It is the network's own, before calibration, so that it compares with the epochs' losses."""
    count: int
    confusion: list[list[int]] | None = None
    """Rows are the true classes, columns the predicted ones."""
    per_class: ClassCounts | None = None
    loss_std: float | None = None
    """The standard deviation of the images' losses. Earlier releases did not record it."""
    metrics: dict[Metric, float] = {}
    """The task's other metrics, each as the mean over the classes, tags or targets."""
    intervals: dict[Metric, tuple[float, float]] = {}
    """The 95% confidence interval of each of `metrics`."""
    baselines: dict[Metric, float] = {}
    """For tags and numbers, what a model that ignores the image can expect at best."""
    per_output: dict[str, list[float | None]] = {}
    """Each tag's or target's own scores, by their names. An undefined score is None."""
    operating_point: OperatingScores | None = None

    @property
    def thresholds(self) -> list[float] | None:
        """For tags, the probability from which each one was counted as present."""
        return cast("list[float] | None", self.per_output.get("threshold"))

    def value(self, metric: Metric) -> float | None:
        """Returns any metric, or None if the task lacks it or these images leave it undefined."""
        return self.metrics.get(metric, getattr(self, metric, None))

    def objective(self, metric: Metric) -> float:
        """Returns a metric, signed so that more is better."""
        return as_objective(self.value(metric), metric)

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
    train_accuracy: float | None
    val_loss: float
    val_accuracy: float | None
    val_balanced_accuracy: float | None
    val_metrics: dict[Metric, float] = {}
    """The task's other metrics, as in `Scores.metrics`."""
    val_standard_error: float | None = None
    """The standard error of `train.metric`, if that is one of `val_metrics`."""
    images: int | None = None
    """The images that it trained on. Earlier releases did not record it, and trained on all."""

    @staticmethod
    def mean(epochs: "list[Epoch]") -> "Epoch":
        """Returns the first epoch, with each validation score averaged over those that have it."""
        if len(epochs) == 1:
            return epochs[0]

        def mean_of(metric: Metric) -> float | None:
            values = [value for each in epochs if (value := each.value(metric)) is not None]
            return sum(values) / len(values) if values else None

        own: tuple[Metric, ...] = ("loss", "accuracy", "balanced_accuracy")
        metrics = {name: mean_of(name) for each in epochs for name in each.val_metrics}
        means = {f"val_{name}": mean_of(name) for name in own}
        return epochs[0].model_copy(update={**means, "val_metrics": metrics})

    def value(self, metric: Metric) -> float | None:
        """Returns a validation metric, or None if it was not recorded."""
        return self.val_metrics.get(metric, getattr(self, f"val_{metric}", None))

    def objective(self, metric: Metric) -> float:
        """Returns a validation metric, signed so that more is better."""
        return as_objective(self.value(metric), metric)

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
    stopped_by: str | None = None
    """The user's callback that ended training with the latest epoch."""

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
