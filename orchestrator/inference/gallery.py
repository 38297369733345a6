"""Makes the pictures of a run's report: samples, augmented samples, answers and mistakes."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.dataset import DataSplits, Split
from orchestrator.data.images import Indices
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.run_images import dataset_of
from orchestrator.data.sampling import shuffled, strata, stratified_split
from orchestrator.data.scaling import PixelScaler
from orchestrator.data.thumbnails import thumbnail
from orchestrator.devices.hardware import best_device
from orchestrator.devices.threads import limited_threads
from orchestrator.errors import InputError
from orchestrator.inference.mistakes import mistakes_by_class, precision_recall_curves
from orchestrator.inference.per_image import image_results
from orchestrator.inference.predictor import BatchOutputs, Predictor
from orchestrator.inference.validation import layers_before_head, outputs_of
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.gallery import Gallery, GalleryImage, TargetFit
from orchestrator.runs.per_image import ImageResult, LabelValue, describe_label
from orchestrator.runs.results import read_result
from orchestrator.runs.trust import UntrustedCodeError
from orchestrator.spec.root import Spec
from orchestrator.tasks import task_for_training
from orchestrator.tasks.base import Task

_COUNT = 24
# A regression is plotted with this many images, for this many of its targets.
_POINTS, _MOST_FITS = 300, 4
_CPU = torch.device("cpu")


def make_gallery(folder: RunFolder) -> Gallery:
    """Choose and encode a run's pictures, or say why some of them cannot be shown."""
    try:
        dataset = dataset_of(folder)
    except InputError as error:
        return Gallery(absence=f"The pictures are left out, as the data cannot be read: {error}")
    spec, train = folder.trained_spec(), dataset.train
    task = task_for_training(spec.train, folder.manifest().outline.data)
    kinds = strata(train.pool.labels[train.rows])
    _, chosen = stratified_split(kinds, _COUNT, seed=0)
    sample = Split(train.pool, train.rows[chosen[np.argsort(kinds[chosen], kind="stable")]])
    gallery = Gallery(_shown(dataset, sample.rows, task), _augmented(spec, dataset, sample, task))
    result = read_result(folder)
    if result.validation is None:
        return gallery
    if folder.spec.is_ensemble_of_folds and result.status == "finished" and not result.test:
        reason = "the ensemble has trained on every image but those of the test set"
        return gallery._replace(absence=f"The model's answers are left out, because {reason}.")
    try:
        model = Predictor(folder, best_device(spec.resources.device))
    except InputError as error:
        if result.status == "finished" and not isinstance(error, UntrustedCodeError):
            raise
        return gallery._replace(absence=f"The model's answers are left out, because {error}.")
    # A test set that was not scored is not looked at.
    return _with_answers(gallery, model, dataset, "test" if result.test else "validation")


def _with_answers(gallery: Gallery, model: Predictor, dataset: DataSplits, name: str) -> Gallery:
    split: Split = getattr(dataset, name)
    names = dataset.decoded.distinct_names()
    paths, is_regression = [names[row] for row in split.rows], model.card.task == "regression"
    outputs, labels = _outputs(model, split, dataset)
    results = list(image_results(model, outputs, labels, paths, [name] * len(split)))

    def shown(positions: list[int]) -> list[GalleryImage]:
        images = split.pool.images[split.rows[positions]]
        return [
            GalleryImage(
                thumbnail(image),
                describe_label(each.label),
                each.path,
                describe_label(each.prediction),
                each.confidence if model.task.has_accuracy else None,
                is_wrong=each.label != each.prediction and not is_regression,
            )
            for image, each in zip(images, (results[at] for at in positions), strict=True)
        ]

    order = shuffled(len(split), 0).tolist()
    wrong = [at for at, each in enumerate(results) if each.label != each.prediction]
    worst = sorted(wrong, key=lambda at: -results[at].error)[:_COUNT]
    points = [results[at] for at in order[:_POINTS]]
    return gallery._replace(
        answers=shown(order[:_COUNT]),
        mistakes=shown(worst) if worst else [],
        mistakes_by_class=mistakes_by_class(results, shown),
        curves=precision_recall_curves(results),
        fits=[_fit(each, points) for each in model.card.classes[:_MOST_FITS] if is_regression],
    )


def _outputs(model: Predictor, split: Split, dataset: DataSplits) -> tuple[BatchOutputs, Tensor]:
    """Where only the head was trained, the run's test has left its features in the cache."""
    frozen = layers_before_head(model, read_result(model.folder).best_epoch, dataset.decoded)
    with limited_threads():
        found = outputs_of(model, split, frozen)
    values = model.task.activation(found.outputs)
    unmarked = torch.zeros(len(split), dtype=torch.bool)  # A report does not show `unfamiliar`.
    return BatchOutputs(found.outputs, values, model.task.decide(values), unmarked), found.labels


def _fit(target: str, results: list[ImageResult]) -> TargetFit:
    def number(value: LabelValue) -> float:
        return value[target] if isinstance(value, dict) else cast("float", value)

    true = [number(each.label) for each in results]
    return TargetFit(target, true, [number(each.prediction) for each in results])


def _shown(dataset: DataSplits, rows: Indices, task: Task) -> list[GalleryImage]:
    pool, classes = dataset.decoded.pool, dataset.decoded.classes
    names, labels = dataset.decoded.distinct_names(), torch.from_numpy(pool.labels[rows])
    return [
        GalleryImage(thumbnail(image), task.describe(label, classes), names[row])
        for image, label, row in zip(pool.images[rows], labels, rows, strict=True)
    ]


def _augmented(spec: Spec, dataset: DataSplits, sample: Split, task: Task) -> list[GalleryImage]:
    if not spec.data.augment:
        return []
    classes, unit = dataset.decoded.classes, PixelScaler("unit", [0], [1])
    preparation = BatchRecipe(len(sample), spec.data.augment, unit, torch.float32, task.encode)
    (batch,) = BatchLoader(sample, _CPU).shuffled(preparation, (spec.seed,))
    images = (batch.images * 255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
    return [
        GalleryImage(thumbnail(images[at]), task.describe(batch.labels[at], classes), "")
        for at in np.argsort(strata(batch.labels.numpy()), kind="stable")
    ]
