"""What a model learns to predict. The two functions here choose the `Task` of a run."""

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import ModelCard
from orchestrator.spec.train import TrainSpec
from orchestrator.tasks.base import Task
from orchestrator.tasks.multiclass import Multiclass, class_weights


def task_for_training(train: TrainSpec, data: DataSummary) -> Task:
    """Return the task that a spec trains on this data."""
    return Multiclass(data.class_counts["train"], train.label_smoothing, class_weights(train, data))


def task_for_prediction(card: ModelCard) -> Task:
    """Return the task of a stored model, whose card does not record the training set."""
    return Multiclass([1] * len(card.classes))
