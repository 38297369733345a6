"""A spec's data, split for training, validation and test."""

import math
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.data.cache import load_decoded
from orchestrator.data.images import Indices, Labelled
from orchestrator.data.sampling import stratified_split
from orchestrator.errors import SpecError
from orchestrator.runs.records import DataSummary
from orchestrator.spec.data import DataSpec

_BLOCK_PIXELS = 1 << 20


@dataclass(frozen=True)
class Split:
    """Some rows of a cached array, which is never copied."""

    pool: Labelled
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Dataset:
    source: str
    digest: str
    classes: list[str]
    train: Split
    validation: Split
    test: Split

    def shortened(self, images: int) -> "Dataset":
        """For a measurement: so many training images, and validation images in proportion."""
        held_out = math.ceil(images * len(self.validation) / len(self.train))
        train = replace(self.train, rows=self.train.rows[:images])
        validation = replace(self.validation, rows=self.validation.rows[:held_out])
        return replace(self, train=train, validation=validation)


def load_dataset(data: DataSpec) -> Dataset:
    decoded, digest = load_decoded(data)
    labels = np.asarray(decoded.train.labels)
    rows = np.arange(len(labels))
    if data.limit is not None and data.limit < len(rows):
        _, rows = stratified_split(labels, data.limit, data.split_seed)
    held_out = max(1, round(len(rows) * data.validation))
    if held_out >= len(rows):
        raise SpecError("data.validation", f"leaves none of the {len(rows)} images to train on")
    train, validation = stratified_split(labels[rows], held_out, data.split_seed)
    return Dataset(
        source=data.source,
        digest=digest,
        classes=decoded.classes,
        train=Split(decoded.train, rows[train]),
        validation=Split(decoded.train, rows[validation]),
        test=Split(decoded.test, np.arange(len(decoded.test.labels))),
    )


def summarise(dataset: Dataset) -> DataSummary:
    _, height, width, channels = dataset.train.pool.images.shape
    splits = {"train": dataset.train, "validation": dataset.validation, "test": dataset.test}
    mean, std = _pixel_statistics(dataset.train)
    return DataSummary(
        source=dataset.source,
        digest=dataset.digest,
        shape=(channels, height, width),
        classes=dataset.classes,
        class_counts={
            name: np.bincount(
                split.pool.labels[split.rows], minlength=len(dataset.classes)
            ).tolist()
            for name, split in splits.items()
        },
        mean=mean,
        std=std,
    )


def _pixel_statistics(split: Split) -> tuple[list[float], list[float]]:
    images = split.pool.images
    channels = images.shape[-1]
    sums, squares = np.zeros(channels), np.zeros(channels)
    block = max(1, _BLOCK_PIXELS // images[0].size)
    for start in range(0, len(split), block):
        pixels = images[split.rows[start : start + block]].reshape(-1, channels)
        planes = pixels.T.astype(np.uint16, order="C")
        sums += planes.sum(axis=1, dtype=np.uint64)
        squares += (planes * planes).sum(axis=1, dtype=np.uint64)
    count = len(split) * images[0].size // channels
    mean = sums / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    return (mean / 255).tolist(), (std / 255).tolist()
