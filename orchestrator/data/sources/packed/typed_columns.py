"""Labels the rows of Parquet files and shards, which have class names, lists and null values."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.data.images import (
    Label,
    SourceContents,
    SourcePart,
    SplitName,
    TrainingReadOptions,
)
from orchestrator.data.picture_files import Picture
from orchestrator.data.sources.names import plain
from orchestrator.data.sources.tables.columns import Columns
from orchestrator.data.sources.tables.label_columns import USUAL_LABELS
from orchestrator.data.sources.unlabelled import labelled_splits
from orchestrator.errors import AmbiguousError, InputError
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

UNLABELLED = -1
"""Hugging Face's label for an image whose class is not published."""


@dataclass(frozen=True)
class TypedRows:
    """Holds the pictures of some shards, and reads their other columns on demand."""

    path: Path
    pictures: list[Picture]
    names: list[str]
    splits: Sequence[SplitName | None]
    """What each row's file is named for."""
    columns: list[str]
    values: Callable[[str], Iterator[Any]]
    """Yields a column's values. A number that the source has a class name for comes as that."""
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    """The classes of each column that declares some."""
    format_labels: Sequence[str] = ()
    """The names that the format keeps for labels, which go before the usual ones."""


@dataclass(frozen=True)
class _TextColumn:
    """Reads a column as text whenever it is iterated over, so that it is never held in memory."""

    rows: TypedRows
    name: str

    def __iter__(self) -> Iterator[str]:
        return map(_text, self.rows.values(self.name))


def distinct_names(names: list[str]) -> list[str]:
    """Adds their numbers to classes that share a name, as ImageNet's two kinds of crane do."""
    counts = Counter(names := [name.strip() for name in names])
    return [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names)]


def labelled_contents(
    rows: TypedRows, data: DataSpec, earlier: TrainingReadOptions | None
) -> SourceContents:
    """Gives the rows their labels, splits and groups, and leaves out those without a label."""
    columns = Columns(rows.path, rows.columns, data, earlier.reading if earlier else ReadOptions())
    cells = {index: _TextColumn(rows, name) for index, name in enumerate(rows.columns)}
    declared = list(map(plain, rows.class_names))
    label = columns.labels(cells, (rows.format_labels, USUAL_LABELS, declared))
    # Unless it is stated, a column gives the splits only where the files' names do not.
    split = columns.split(cells, label) if data.split_column or len(set(rows.splits)) == 1 else None
    group = columns.group(label, split)

    splits = [each if each and data.split_column is None else "train" for each in rows.splits]
    if split is not None:
        splits = columns.splits_in(split, list(cells[split]))
    names = [rows.columns[index] for index in label]
    classes = rows.class_names.get(names[0]) if len(names) == 1 else None
    labels = _labels(rows, names)
    if not classes:
        labels = _without_minus_one(rows.path, labels, splits, data, earlier)
    kept, notes = labelled_splits(splits, labels)
    if not any(kept):
        raise InputError(f"{rows.path} has no labelled images: '{names[0]}' is empty or -1")
    if len(set(kept) - {None}) == 1:
        kept = ["train" if each else None for each in kept]

    filled = ["" if each is None else each for each in labels]
    groups = None if group is None else list(cells[group])
    return SourceContents(
        SourcePart("train", rows.pictures, filled, rows.names, groups).divided(kept),
        classes,
        notes + columns.notes,
        columns.reading(label, split, group),
        label_columns=names if len(names) > 1 else None,
    )


def _labels(rows: TypedRows, columns: list[str]) -> list[Label | None]:
    """Returns each row's label, or None where it is null."""
    if len(columns) > 1:
        cells = zip(*(_TextColumn(rows, name) for name in columns), strict=True)
        return [each if any(each) else None for each in cells]
    return [
        tuple(_text(item) for item in value if item is not None)
        if isinstance(value, list)
        else (_text(value) or (value if value == "" else None))
        for value in rows.values(columns[0])
    ]


def _without_minus_one(
    path: Path,
    labels: list[Label | None],
    splits: list[SplitName],
    data: DataSpec,
    earlier: TrainingReadOptions | None,
) -> list[Label | None]:
    """Among class numbers from 0 upwards, -1 may mean "unlabelled" or be a class of its own."""
    mark, found = str(UNLABELLED), set(labels) - {None}
    naming = data.class_names or (earlier.reading.class_names if earlier else None)
    is_class = mark in (naming or ()) or (earlier is not None and mark in earlier.classes)
    numbers = {int(each) for each in found if isinstance(each, str) and each.isdecimal()}
    if mark not in found or is_class or len(numbers) < len(found) - 1:
        return labels
    if not isinstance(naming, list):
        pairs = list(zip(splits, labels, strict=True))
        published = {split for split, label in pairs if label not in (mark, None)}
        labels = [label if split in published else None for split, label in pairs]
        if mark not in labels or len(numbers) < 2 or numbers != set(range(len(numbers))):
            return labels
        raise AmbiguousError.between(
            f"{path}: the label -1 may mark unlabelled images.",
            {
                "leaves those out": [f"data.class_names={json.dumps(sorted(numbers))}"],
                "takes -1 as a class": [f"data.class_names={json.dumps({mark: mark})}"],
            },
        )
    return [None if label == mark else label for label in labels]


def _text(value: Any) -> str:
    """Spells a value as the cell of a CSV would."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, bool) else value).strip()
