"""Splits a spec's data for training, validation and test, and summarises it."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.cache import USUAL_SIDE, load_decoded
from orchestrator.data.familiarity import usual_brightness
from orchestrator.data.images import LEFT_OUT, SPLITS, DecodedData, Indices, LabelledImages
from orchestrator.data.leave_out import without_listed
from orchestrator.data.sampling import (
    keys_by_name,
    random_bits,
    strata,
    stratified_folds,
    stratified_split,
    with_every_tag,
)
from orchestrator.errors import SpecError
from orchestrator.runs.records.data import DataSummary, TargetScaling
from orchestrator.spec.data import DataSpec, TaskChoice

SplitRule = Callable[[Indices, int, int, Indices | None], tuple[Indices, Indices]]
"""Takes what `stratified_split` does, and answers as it does."""

_BLOCK_PIXELS = 1 << 20
_MOST_MEASURED = 1 << 28


@dataclass(frozen=True)
class Split:
    """Selects some rows of a cached array, without copying them."""

    pool: LabelledImages
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class DataSplits:
    """Holds the training, validation and test splits of one decoded source."""

    source: str
    decoded: DecodedData
    train: Split
    validation: Split
    test: Split
    folds: Indices | None = None
    """Under `data.folds`, the fold in which each image is validated, or 0 if it is in none."""

    @classmethod
    def of(cls, source: str, decoded: DecodedData, splits: Indices) -> "DataSplits":
        """Builds a dataset from each image's index in `SPLITS`."""
        order = (SPLITS.index(name) for name in ("train", "validation", "test"))
        train, validation, test = (Split(decoded.pool, np.flatnonzero(splits == i)) for i in order)
        return cls(source, decoded, train, validation, test)

    def splits(self) -> Indices:
        """Gives each image's index in `SPLITS`, or `LEFT_OUT`."""
        splits = np.full(len(self.decoded.splits), LEFT_OUT)
        for index, name in enumerate(SPLITS):
            splits[getattr(self, name).rows] = index
        return splits

    def for_fold(self, fold: int) -> "DataSplits":
        """Validates on one of the folds, and trains on the others."""
        assert self.folds is not None
        pool, rows = self.decoded.pool, np.union1d(self.train.rows, self.validation.rows)
        is_held_out = self.folds[rows] == fold
        train, validation = Split(pool, rows[~is_held_out]), Split(pool, rows[is_held_out])
        return replace(self, train=train, validation=validation)

    def with_validation_of(self, images: int) -> "DataSplits":
        """Keeps this many validation images, with the classes in proportion."""
        rows = self.validation.rows
        kept = stratified_split(strata(self.validation.pool.labels[rows]), images, seed=0)[1]
        return replace(self, validation=replace(self.validation, rows=rows[kept]))

    def shortened(self, images: int) -> "DataSplits":
        """Keeps this many training images, and validation images in proportion."""
        held_out = math.ceil(images * len(self.validation) / len(self.train))
        train = replace(self.train, rows=self.train.rows[:images])
        validation = replace(self.validation, rows=self.validation.rows[:held_out])
        return replace(self, train=train, validation=validation)


def load_dataset(data: DataSpec, task: TaskChoice = "auto") -> DataSplits:
    """Decodes and splits the spec's data."""
    return split_up(load_decoded(data, task=task), data)


def split_up(decoded: DecodedData, data: DataSpec, rule: SplitRule | None = None) -> DataSplits:
    """Holds out of the training images whichever splits the source lacks."""
    train, test, validation = map(decoded.rows, SPLITS)
    keys = _keys_of_files(decoded, data)

    def divide(rows: Indices, count: int, groups: Indices | None) -> tuple[Indices, Indices]:
        own_rule = rule or partial(stratified_split, keys=None if keys is None else keys[rows])
        return own_rule(strata(decoded.pool.labels[rows]), count, data.split_seed, groups)

    def hold_out(rows: Indices, share: float, key: str) -> tuple[Indices, Indices]:
        count = max(1, round(len(rows) * share))
        stay, go = divide(rows, count, decoded.groups[rows])
        if not len(stay):
            alike = " (copies, and the rows of a group, stay together)" * (count < len(rows))
            raise SpecError(key, f"leaves none of the {len(rows)} images to train on{alike}")
        if decoded.task == "multilabel":
            lots = random_bits(len(rows), data.split_seed) if keys is None else keys[rows]
            stay, go = with_every_tag(decoded.pool.labels[rows], decoded.groups[rows], go, lots)
        return rows[stay], rows[go]

    if not len(test):
        train, test = hold_out(train, data.test_share, "data.test_share")
    if data.limit is not None and data.limit < len(train):
        train = train[divide(train, data.limit, None)[1]]
    if not len(validation):
        train, validation = hold_out(train, data.validation, "data.validation")
    part = partial(Split, decoded.pool)
    dataset = DataSplits(data.source, decoded, part(train), part(validation), part(test))
    dataset = with_folds(dataset, data)
    # This comes last, so that the list moves no other image to another split or fold.
    rows = dataset.train.rows, dataset.validation.rows, dataset.test.rows
    decoded, (train, validation, test) = without_listed(decoded, data, rows)
    return DataSplits(
        data.source, decoded, part(train), part(validation), part(test), dataset.folds
    )


def with_folds(
    dataset: DataSplits, data: DataSpec, always_trained: Indices | None = None
) -> DataSplits:
    """Divides the training and validation images into `data.folds`, and holds out `data.fold`."""
    if not data.folds:
        return dataset
    decoded, rows = dataset.decoded, np.union1d(dataset.train.rows, dataset.validation.rows)
    if always_trained is not None:
        rows = np.setdiff1d(rows, always_trained)
    if (count := len(np.unique(groups := decoded.groups[rows]))) < data.folds:
        units = "images" if count == len(rows) else "groups (copies count as one)"
        raise SpecError("data.folds", f"is more than the {count} {units} that can be held out")
    keys = _keys_of_files(decoded, data)
    lots = random_bits(len(rows), data.split_seed) if keys is None else keys[rows]
    folds: Indices = np.zeros(len(decoded.splits), np.int8)
    folds[rows] = stratified_folds(strata(decoded.pool.labels[rows]), data.folds, groups, lots)
    return replace(dataset, folds=folds).for_fold(data.fold or 1)


def _keys_of_files(decoded: DecodedData, data: DataSpec) -> NDArray[np.uint64] | None:
    """A folder's pictures keep their splits when others are added, and so their cached features."""
    has_files = data.source in ("folder", "archive")
    return keys_by_name(decoded.names(), data.split_seed) if has_files else None


def split_digest(dataset: DataSplits) -> str:
    """Returns a hash that two datasets of one source share only if they are split alike."""
    return hashlib.sha256(dataset.splits().astype(np.int8).data).hexdigest()


def _held_out_digest(dataset: DataSplits) -> str:
    splits = dataset.splits().astype(np.int8)
    splits[dataset.train.rows] = LEFT_OUT
    return hashlib.sha256(splits.data).hexdigest()


def summarise(dataset: DataSplits, largest_side: int = USUAL_SIDE) -> DataSummary:
    """Gathers the facts about the data that a model is planned with, and a run records."""
    _, height, width, channels = dataset.train.pool.images.shape
    mean, std = _pixel_statistics(dataset.train)
    is_regression = dataset.decoded.task == "regression"
    return DataSummary(
        source=dataset.source,
        digest=dataset.decoded.digest,
        cache_key=dataset.decoded.folder.name,
        largest_side=largest_side,
        audit=dataset.decoded.audit,
        shape=(channels, height, width),
        classes=dataset.decoded.classes,
        task=dataset.decoded.task,
        **counts_of(dataset),
        target_scaling=_target_scaling(dataset.train) if is_regression else None,
        mean=mean,
        std=std,
        source_digest=dataset.decoded.source_digest,
        split_digest=split_digest(dataset),
        held_out_digest=_held_out_digest(dataset),
        reading=dataset.decoded.reading,
        left_out=dataset.decoded.left_out,
        usual_brightness=usual_brightness(dataset.train.pool.images, dataset.train.rows),
    )


def counts_of(dataset: DataSplits) -> dict[str, Any]:
    """Returns the fields of a `DataSummary` that count each split's images and classes."""
    splits = {"train": dataset.train, "validation": dataset.validation, "test": dataset.test}
    by_class = {name: _class_counts(each, dataset.decoded) for name, each in splits.items()}
    return {"class_counts": by_class, "image_counts": {k: len(v) for k, v in splits.items()}}


def _class_counts(split: Split, decoded: DecodedData) -> list[int]:
    labels, outputs = split.pool.labels[split.rows], len(decoded.classes)
    if decoded.task == "regression":
        return [len(split)] * outputs
    counts = labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels, minlength=outputs)
    return list(map(int, counts))


def _target_scaling(split: Split) -> TargetScaling:
    values = split.pool.labels[split.rows]
    # A target that never varies has nothing to standardise.
    std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
    return TargetScaling(mean=values.mean(axis=0).tolist(), std=std.tolist())


def _pixel_statistics(split: Split) -> tuple[list[float], list[float]]:
    images = split.pool.images
    image_values = math.prod(images.shape[1:])
    # An even sample of a large split, which need not be read whole for each run.
    split = replace(
        split, rows=split.rows[:: math.ceil(len(split) * image_values / _MOST_MEASURED)]
    )
    channels = images.shape[-1]
    sums, squares = np.zeros(channels), np.zeros(channels)
    block = max(1, _BLOCK_PIXELS // image_values)
    for start in range(0, len(split), block):
        pixels = images[split.rows[start : start + block]].reshape(-1, channels)
        planes = pixels.T.astype(np.uint16, order="C")
        sums += planes.sum(axis=1, dtype=np.uint64)
        squares += (planes * planes).sum(axis=1, dtype=np.uint64)
    count = len(split) * image_values // channels
    mean = sums / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    return (mean / 255).tolist(), (std / 255).tolist()
