"""Scores a stored model on labelled images, and keeps its answer for each of them."""

from collections.abc import Sequence

import torch

from orchestrator.data.dataset import Split
from orchestrator.data.labels import label_value
from orchestrator.data.loader import BatchLoader
from orchestrator.devices.global_state import keep_freed_memory
from orchestrator.devices.hardware import get_device
from orchestrator.devices.threads import limited_threads
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.per_image import ImageResult, LabelValue
from orchestrator.runs.predictions import AnyPrediction, Prediction, TagPrediction
from orchestrator.runs.records.training import Scores
from orchestrator.training.distributed import DistributedContext


@torch.no_grad()
@limited_threads()
@keep_freed_memory()
def score_each_image(
    model: Predictor, split: Split, paths: Sequence[str], split_names: Sequence[str]
) -> tuple[Scores, list[ImageResult]]:
    """Return the scores of a split and a result for each image, from one pass over them.

    `paths` and `split_names` have an item for each of the split's rows.
    """
    task, classes, results = model.task, model.card.classes, list[ImageResult]()
    metrics, top = task.metrics(model.device), 2 if len(classes) == 2 else 1
    for pixels, labels in BatchLoader(split, model.device).in_order(model.batch_size):
        with get_device(model.device).exact_kernels(autotune=False):
            outputs, features = model.with_features(pixels, model.model)
            marks = model.detector(pixels, features).tolist()
        metrics.update(outputs, labels)
        values, first = task.activation(outputs), len(results)
        predictions = task.predictions(paths[first : first + len(values)], values, classes, top)
        errors = task.errors(values, labels).tolist()
        columns = predictions, labels.cpu().numpy(), errors, marks
        for prediction, label, error, mark in zip(*columns, strict=True):
            answer, confidence, probabilities = _answer(prediction)
            image = prediction.path, split_names[len(results)], label_value(label, classes)
            results.append(ImageResult(*image, answer, confidence, error, probabilities, mark))
    context = DistributedContext(model.device)
    return metrics.compute(context.all_reduce, context.all_gather), results


def _answer(prediction: AnyPrediction) -> tuple[LabelValue, float | None, dict[str, float]]:
    """Return the answer in the form of a label, its confidence, and the probabilities."""
    if isinstance(prediction, Prediction):
        probabilities = dict(prediction.top) if len(prediction.top) > 1 else {}
        return prediction.label, prediction.confidence, probabilities
    if isinstance(prediction, TagPrediction):
        given, probabilities = set(prediction.labels), prediction.confidences
        least = min(each if tag in given else 1 - each for tag, each in probabilities.items())
        return [tag for tag in probabilities if tag in given], least, probabilities
    return prediction.value, None, {}
