"""What a model learns to predict. The two functions here choose the `Task` of a run."""

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import ModelCard
from orchestrator.spec.train import Metric, TrainSpec
from orchestrator.tasks.base import Task
from orchestrator.tasks.multiclass import Multiclass, class_weights
from orchestrator.tasks.multilabel import Multilabel, positive_weights
from orchestrator.tasks.regression import Regression


def task_for_training(train: TrainSpec, data: DataSummary) -> Task:
    """Return the task that a spec trains on this data."""
    counts, smoothing = data.class_counts["train"], train.label_smoothing
    if data.target_scaling:
        return Regression(data.target_scaling)
    if data.task == "multilabel":
        frequencies = [count / data.count("train") for count in counts]
        return Multilabel(frequencies, smoothing, positive_weights(train, data))
    weights = class_weights(train, data)
    return Multiclass(counts, smoothing, weights, needs_auc=train.metric == "auc")


def task_for_prediction(card: ModelCard, metric: Metric) -> Task:
    """Return the task of a stored model, whose card does not record the training set."""
    if card.target_scaling:
        return Regression(card.target_scaling)
    if card.task == "multilabel":
        even = [0.5] * len(card.classes)
        return Multilabel(even, thresholds=card.thresholds or even, card=card)
    return Multiclass([1] * len(card.classes), needs_auc=metric == "auc", card=card)
