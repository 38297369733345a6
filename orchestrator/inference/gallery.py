"""Makes the pictures of a run's report: samples, augmented samples, answers and mistakes."""

import io

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from orchestrator.data.dataset import DataSplits, Split
from orchestrator.data.images import Indices
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.run_images import dataset_of
from orchestrator.data.sampling import shuffled, stratified_split
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.global_state import keep_freed_memory
from orchestrator.devices.hardware import best_device
from orchestrator.errors import InputError
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.predictions import Gallery, GalleryImage
from orchestrator.runs.results import read_result
from orchestrator.runs.trust import UntrustedCodeError

_COUNT = 24
_LARGEST_SIDE = 160
_CPU = torch.device("cpu")


def make_gallery(folder: RunFolder) -> Gallery:
    """Choose and encode a run's pictures, or say why some of them cannot be shown."""
    try:
        dataset = dataset_of(folder)
    except InputError as error:
        return Gallery(absence=f"The pictures are left out, as the data cannot be read: {error}")
    train = dataset.train
    _, chosen = stratified_split(train.pool.labels[train.rows], _COUNT, seed=0)
    rows = train.rows[chosen]
    sample = Split(train.pool, rows[np.argsort(train.pool.labels[rows], kind="stable")])
    gallery = Gallery(
        samples=_shown(dataset, sample.rows), augmented=_augmented(folder, dataset, sample)
    )
    result = read_result(folder)
    if result.validation is None:
        return gallery
    try:
        model = Predictor(folder, best_device())
    except InputError as error:
        if result.status == "finished" and not isinstance(error, UntrustedCodeError):
            raise
        return gallery._replace(absence=f"The model's answers are left out, because {error}.")
    # A test set that was not scored is not looked at.
    split = dataset.test if result.test else dataset.validation
    confidences, answers = _predict(model, split)
    wrong = np.flatnonzero(answers != split.pool.labels[split.rows])

    def answered(positions: Indices) -> list[GalleryImage]:
        pictures = _shown(dataset, split.rows[positions])
        return [
            each._replace(answer=result.classes[answers[at]], confidence=float(confidences[at]))
            for each, at in zip(pictures, positions, strict=True)
        ]

    mistakes = answered(wrong[np.argsort(-confidences[wrong])][:_COUNT])
    return gallery._replace(answers=answered(shuffled(len(split), 0)[:_COUNT]), mistakes=mistakes)


@keep_freed_memory()
def _predict(model: Predictor, split: Split) -> tuple[NDArray[np.float64], Indices]:
    """Return each image's confidence and predicted class."""
    # A small tensor for each batch would fragment the heap, so the arrays are made beforehand.
    confidences, answers, seen = np.empty(len(split)), np.empty(len(split), np.int64), 0
    for pixels, _ in BatchLoader(split, model.device).in_order(model.batch_size):
        best = model(pixels).cpu().max(dim=1)
        first, seen = seen, seen + len(pixels)
        confidences[first:seen], answers[first:seen] = best.values.numpy(), best.indices.numpy()
    return confidences, answers


def _shown(dataset: DataSplits, rows: Indices) -> list[GalleryImage]:
    pool, classes, names = dataset.decoded.pool, dataset.decoded.classes, dataset.decoded.names()
    images = torch.from_numpy(np.array(pool.images[rows])).permute(0, 3, 1, 2)
    return [
        GalleryImage(_encoded(image), classes[pool.labels[row]], names[row])
        for image, row in zip(images, rows, strict=True)
    ]


def _augmented(folder: RunFolder, dataset: DataSplits, sample: Split) -> list[GalleryImage]:
    spec = folder.trained_spec()
    if not spec.data.augment:
        return []
    classes, unit = dataset.decoded.classes, PixelScaler("unit", [0], [1])
    preparation = BatchRecipe(len(sample), spec.data.augment, unit, torch.float32, _no_targets)
    (batch,) = BatchLoader(sample, _CPU).shuffled(preparation, (spec.seed,))
    order = batch.labels.argsort(stable=True)
    return [
        GalleryImage(_encoded(batch.images[at] * 255), classes[batch.labels[at]], "")
        for at in order
    ]


def _no_targets(labels: Tensor) -> Tensor:
    return torch.zeros(len(labels), 1)


def _encoded(image: Tensor) -> bytes:
    if len(image) not in (1, 3):  # Of several bands, the first three are shown as RGB.
        image = image[[0, 1, min(2, len(image) - 1)]]
    pixels = image.float().round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy()
    picture = Image.fromarray(pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(content := io.BytesIO(), "WEBP", lossless=max(picture.size) <= 64, quality=85)
    return content.getvalue()
