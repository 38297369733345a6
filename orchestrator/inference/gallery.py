"""Makes the pictures of a run's report: samples, augmented samples, answers and mistakes."""

import io
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from orchestrator.data.dataset import DataSplits, Split
from orchestrator.data.images import Indices
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.run_images import dataset_of
from orchestrator.data.sampling import shuffled, strata, stratified_split
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.global_state import keep_freed_memory
from orchestrator.devices.hardware import best_device
from orchestrator.devices.threads import limited_threads
from orchestrator.errors import InputError
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.predictions import Gallery, GalleryImage, TargetFit
from orchestrator.runs.results import read_result
from orchestrator.runs.trust import UntrustedCodeError
from orchestrator.spec.root import Spec
from orchestrator.tasks import task_for_training
from orchestrator.tasks.base import Task

_COUNT = 24
# A regression is plotted with this many images, for this many of its targets.
_POINTS, _MOST_FITS = 300, 4
_LARGEST_SIDE = 160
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
    try:
        model = Predictor(folder, best_device(spec.resources.device))
    except InputError as error:
        if result.status == "finished" and not isinstance(error, UntrustedCodeError):
            raise
        return gallery._replace(absence=f"The model's answers are left out, because {error}.")
    # A test set that was not scored is not looked at.
    split = dataset.test if result.test else dataset.validation
    return _with_answers(gallery, model, dataset, split)


@limited_threads()
@keep_freed_memory()
def _with_answers(gallery: Gallery, model: Predictor, dataset: DataSplits, split: Split) -> Gallery:
    task, names, loader = model.task, model.card.classes, BatchLoader(split, model.device)
    # A small tensor for each batch would fragment the heap, so the array is made beforehand.
    errors, seen = np.empty(len(split)), 0
    for pixels, labels in loader.in_order(model.batch_size):
        first, seen = seen, seen + len(pixels)
        errors[first:seen] = task.errors(model(pixels), labels).cpu().numpy()

    def values_at(positions: Indices) -> Tensor:
        blocks = np.array_split(positions, len(positions) // model.batch_size + 1)
        return torch.cat([model(loader.take(each)[0]).cpu() for each in blocks if len(each)])

    def answered(positions: Indices) -> Iterator[GalleryImage]:
        values, pictures = values_at(positions), _shown(dataset, split.rows[positions], task)
        for picture, at, row, answer in zip(
            pictures, positions, values, task.decide(values), strict=True
        ):
            yield picture._replace(
                answer=task.describe(answer, names),
                confidence=float(row[answer]) if task.has_accuracy else None,
                is_wrong=errors[at] > 0 and model.card.task != "regression",
            )

    order, worst = shuffled(len(split), 0), np.argsort(-errors)[:_COUNT]
    if len(worst := worst[errors[worst] > 0]):
        gallery = gallery._replace(mistakes=list(answered(worst)))
    if model.card.task == "regression":
        true = split.pool.labels[split.rows[order[:_POINTS]]].T.tolist()
        fits = map(TargetFit, names[:_MOST_FITS], true, values_at(order[:_POINTS]).T.tolist())
        gallery = gallery._replace(fits=list(fits))
    return gallery._replace(answers=list(answered(order[:_COUNT])))


def _shown(dataset: DataSplits, rows: Indices, task: Task) -> list[GalleryImage]:
    pool, classes, names = dataset.decoded.pool, dataset.decoded.classes, dataset.decoded.names()
    images = torch.from_numpy(np.array(pool.images[rows])).permute(0, 3, 1, 2)
    return [
        GalleryImage(_encoded(image), task.describe(label, classes), names[row])
        for image, label, row in zip(images, torch.from_numpy(pool.labels[rows]), rows, strict=True)
    ]


def _augmented(spec: Spec, dataset: DataSplits, sample: Split, task: Task) -> list[GalleryImage]:
    if not spec.data.augment:
        return []
    classes, unit = dataset.decoded.classes, PixelScaler("unit", [0], [1])
    preparation = BatchRecipe(len(sample), spec.data.augment, unit, torch.float32, task.encode)
    (batch,) = BatchLoader(sample, _CPU).shuffled(preparation, (spec.seed,))
    return [
        GalleryImage(_encoded(batch.images[at] * 255), task.describe(batch.labels[at], classes), "")
        for at in np.argsort(strata(batch.labels.numpy()), kind="stable")
    ]


def _encoded(image: Tensor) -> bytes:
    if len(image) not in (1, 3):  # Of several bands, the first three are shown as RGB.
        image = image[[0, 1, min(2, len(image) - 1)]]
    pixels = image.float().round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy()
    picture = Image.fromarray(pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(content := io.BytesIO(), "WEBP", lossless=max(picture.size) <= 64, quality=85)
    return content.getvalue()
