"""Scores a stored model on labelled images, and keeps its answer for each of them."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from orchestrator.data.dataset import Split
from orchestrator.data.labels import label_value
from orchestrator.inference.answers import as_predictions
from orchestrator.inference.predictor import BatchOutputs, Predictor
from orchestrator.runs.per_image import ImageResult, LabelValue
from orchestrator.runs.predictions import AnyPrediction, Prediction, TagPrediction
from orchestrator.runs.records.training import Scores


def score_each_image(
    model: Predictor, split: Split, paths: Sequence[str], split_names: Sequence[str]
) -> tuple[Scores, list[ImageResult]]:
    """Return the scores of a split and a result for each image, from one pass over them.

    `paths` and `split_names` have an item for each of the split's rows.
    """
    results: list[ImageResult] = []

    def add_results(outputs: BatchOutputs, labels: Tensor) -> None:
        rows = slice(len(results), len(results) + len(labels))
        results.extend(image_results(model, outputs, labels, paths[rows], split_names[rows]))

    return model.evaluate_each(split, add_results), results


def image_results(
    model: Predictor,
    outputs: BatchOutputs,
    labels: Tensor,
    paths: Sequence[str],
    split_names: Sequence[str],
) -> Iterator[ImageResult]:
    """Yield a result for each image of a batch, given its outputs and its true labels."""
    classes = model.card.classes
    predictions = as_predictions(model.card, paths, outputs.answers(), 1 + (len(classes) == 2))
    errors = model.task.errors(outputs.values, labels).tolist()
    columns = predictions, split_names, labels.cpu().numpy(), errors
    for prediction, split_name, label, error in zip(*columns, strict=True):
        answer, confidence, probabilities = _answer(prediction)
        image = prediction.path, split_name, label_value(label, classes)
        yield ImageResult(*image, answer, confidence, error, probabilities, prediction.unfamiliar)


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
