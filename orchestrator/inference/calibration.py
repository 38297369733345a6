"""Fits a model card's calibration and thresholds to outputs for images that it did not train on.

Nothing here runs a network. The `outputs` are those of `Task.average`, with a row for each image,
and may be pooled from several models, as those of cross-validation are.
"""

from torch import Tensor

from orchestrator.runs.records.run import ModelCard
from orchestrator.runs.records.training import Scores, Threshold
from orchestrator.spec.train import OperatingPoint
from orchestrator.tasks import task_for_prediction
from orchestrator.tasks.base import Task
from orchestrator.tasks.calibration import fit_platt, fit_temperature
from orchestrator.tasks.thresholds import best_threshold, threshold_for

# One temperature needs no more outputs than this, and more would only take time.
_MOST_FITTED_VALUES = 1 << 22


def calibrate(
    card: ModelCard, outputs: Tensor, labels: Tensor, wanted: OperatingPoint | None = None
) -> ModelCard:
    """Return the card with calibrated probabilities, and with thresholds that suit those."""
    if card.task == "regression":
        return card
    if card.task == "multilabel":
        calibration = fit_platt(outputs, labels)
    else:
        stride = 1 + outputs.numel() // _MOST_FITTED_VALUES
        calibration = fit_temperature(outputs[::stride], labels[::stride])
    card = card.model_copy(update={"calibration": calibration})
    return choose_thresholds(card, outputs, labels, wanted)


def choose_thresholds(
    card: ModelCard, outputs: Tensor, labels: Tensor, wanted: OperatingPoint | None
) -> ModelCard:
    """Return the card with the `wanted` operating point, and the best F1 for any other tag."""
    probabilities = task_for_prediction(card, "loss").activation(outputs).numpy().T
    thresholds, point = None, None
    if card.task == "multilabel":
        thresholds = list(map(best_threshold, labels.bool().numpy().T, probabilities))
    if wanted:
        index = card.classes.index(wanted.label)
        truths = labels[:, index].bool() if thresholds else labels == index
        threshold = threshold_for(wanted, truths.numpy(), probabilities[index])
        point = Threshold(label=wanted.label, threshold=threshold)
        if thresholds:
            thresholds[index] = threshold
    return card.model_copy(update={"thresholds": thresholds, "operating_point": point})


def score_outputs(task: Task, outputs: Tensor, labels: Tensor, batch_size: int = 1024) -> Scores:
    """Score outputs that are at hand. The last digits of a loss depend on the `batch_size`."""
    metrics = task.metrics(outputs.device)
    for batch in zip(outputs.split(batch_size), labels.split(batch_size), strict=True):
        metrics.update(*batch)
    return metrics.compute(all_reduce=Tensor.clone, all_gather=Tensor.clone)
