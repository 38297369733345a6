"""Finds the labels, splits and groups among columns that have types, as in Parquet and JSON."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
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
from orchestrator.data.sources.names import split_named, splits_among, words
from orchestrator.data.sources.tables.columns import (
    GROUP_NAMES,
    LABEL_NAMES,
    USUAL_LABELS,
    holds_splits,
)
from orchestrator.data.sources.tables.table import plain
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

UNLABELLED = -1
"""Hugging Face's label for an image whose class is not published."""
_SPLIT_NAMES = ("split", "set", "subset", "partition")
_MOST_CHOICES, _MOST_SPLIT_VALUES, _SAMPLE = 8, 8, 1000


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
    preferred_label: str | None = None


def distinct_names(names: list[str]) -> list[str]:
    """Adds their numbers to classes that share a name, as ImageNet's two kinds of crane do."""
    counts = Counter(names := [name.strip() for name in names])
    return [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names)]


def named_column(
    path: Path,
    key: str,
    columns: Collection[str],
    data: DataSpec,
    trained: ReadOptions,
    *usual: Collection[str],
) -> str | None:
    """Finds the column that the spec names, or else training had, or else has a usual name."""
    if (stated := getattr(data, key)) is False:
        return None
    if stated:
        return _stated_column(path, key, stated, columns)
    earlier = getattr(trained, key)
    for names in ([plain(earlier)] if isinstance(earlier, str) else [], *usual):
        if len(found := [column for column in columns if plain(column) in names]) > 1:
            choices = {f"takes '{column}'": [f"data.{key}={column}"] for column in found}
            raise AmbiguousError.between(f"{path}: which is the {key.replace('_', ' ')}?", choices)
        if found:
            return found[0]
    return None


def labelled_contents(
    rows: TypedRows, data: DataSpec, earlier: TrainingReadOptions | None
) -> SourceContents:
    """Gives the rows their labels, splits and groups, and leaves out those without a label."""
    trained = earlier.reading if earlier else ReadOptions()
    chosen = _label_columns(rows, data, trained)
    others = [column for column in rows.columns if column not in chosen]
    split_column = _split_column(rows, others, data, trained)
    group_column = named_column(rows.path, "group_column", others, data, trained, GROUP_NAMES)
    splits = _splits(rows, split_column, data)
    classes = rows.class_names.get(chosen[0]) if len(chosen) == 1 else None
    labels, label_columns = _labels(rows, chosen)
    if not classes:
        labels = _without_minus_one(rows.path, labels, splits, data, earlier)

    # A split whose labels are all empty was published without them.
    published = {split for split, label in zip(splits, labels, strict=True) if label}
    kept = [
        split if split in published and label is not None else None
        for split, label in zip(splits, labels, strict=True)
    ]
    if not published:
        raise InputError(f"{rows.path} has no labelled images: '{chosen[0]}' is empty or -1")
    left_out = Counter(split for split, stays in zip(splits, kept, strict=True) if not stays)
    notes = [f"Left out, as unlabelled: {n:,} {split} images." for split, n in left_out.items()]
    if len(published) == 1:
        kept = ["train" if split else None for split in kept]
    groups = None
    if group_column:
        groups = list(map(_text, rows.values(group_column)))
        notes.append(f"Rows with the same '{group_column}' share a split that is made here.")
    filled = ["" if label is None else label for label in labels]
    reading = ReadOptions(
        label_column=chosen[0] if len(chosen) == 1 else chosen,
        group_column=group_column,
        split_column=split_column,
    )
    parts = SourcePart("train", rows.pictures, filled, rows.names, groups).divided(kept)
    return SourceContents(parts, classes, notes, reading, label_columns=label_columns)


def _stated_column(path: Path, key: str, stated: str, columns: Collection[str]) -> str:
    found = [stated] if stated in columns else [c for c in columns if plain(c) == plain(stated)]
    if len(found) != 1:
        raise InputError(
            f"{path} has no column '{stated}' that data.{key} could name, only "
            f"{some_of(list(columns)) or 'pictures'}"
        )
    return found[0]


def _label_columns(rows: TypedRows, data: DataSpec, trained: ReadOptions) -> list[str]:
    several = data.label_column or trained.label_column
    if isinstance(several, list):
        return [_stated_column(rows.path, "label_column", each, rows.columns) for each in several]
    declared = list(rows.class_names)
    usual: list[Collection[str]] = [
        [rows.preferred_label] if rows.preferred_label else [],
        USUAL_LABELS,
    ]
    if len(declared) < 2:
        usual += [list(map(plain, declared)), LABEL_NAMES]
    if found := named_column(rows.path, "label_column", rows.columns, data, trained, *usual):
        return [found]
    if not rows.columns:
        raise InputError(f"{rows.path} has pictures, but no labels")
    samples = {
        column: {_text(value) for value in islice(rows.values(column), _SAMPLE)}
        for column in declared or rows.columns
    }
    choices = {
        f"takes '{column}', which has {some_of(sorted(each[:40] for each in values))}": [
            f"data.label_column={column}"
        ]
        for column, values in islice(samples.items(), _MOST_CHOICES)
    }
    if len(flags := [column for column, values in samples.items() if values <= {"0", "1"}]) > 1:
        choices["takes all columns of 0 and 1"] = [f"data.label_column={json.dumps(flags)}"]
    raise AmbiguousError.between(f"{rows.path}: which column has the labels?", choices)


def _labels(rows: TypedRows, chosen: list[str]) -> tuple[list[Label | None], list[str] | None]:
    """Returns each row's label or None, and the names of its cells if it has several."""
    if len(chosen) > 1:
        cells = zip(*(map(_text, rows.values(column)) for column in chosen), strict=True)
        return [each if any(each) else None for each in cells], chosen
    values = list(rows.values(chosen[0]))
    labels: list[Label | None] = [
        tuple(_text(item) for item in value if item is not None)
        if isinstance(value, list)
        else (_text(value) or (value if value == "" else None))
        for value in values
    ]
    lists = [value for value in values if isinstance(value, list)]
    return labels, [str(place) for place in range(len(lists[0]))] if _are_vectors(lists) else None


def _are_vectors(lists: list[list[Any]]) -> bool:
    """Tells lists with a place for each class or number, such as [0, 1, 0], from lists of tags."""
    if len({len(each) for each in lists}) != 1 or len(lists[0]) < 2:
        return False
    items = {item for each in lists for item in each}
    if not all(isinstance(item, int | float) for item in items):
        return False
    has_fractions = any(isinstance(item, float) for item in items)
    return items <= {0, 1} or has_fractions or any(len(set(each)) < len(each) for each in lists)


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


def _split_column(
    rows: TypedRows, others: list[str], data: DataSpec, trained: ReadOptions
) -> str | None:
    """Unless it is stated, a column gives the splits only where the files' names do not."""
    if not data.split_column and (data.split_column is False or len(set(rows.splits)) > 1):
        return None
    if found := named_column(rows.path, "split_column", others, data, trained, _SPLIT_NAMES):
        return found
    short = {column: values for column in others if (values := _if_few(rows.values(column)))}
    named = [column for column, values in short.items() if holds_splits(values)]
    flags = [c for c, values in short.items() if split_named(c) and set(values) == {"0", "1"}]
    possible = named + flags
    # A flag that is mostly true, such as is_valid, may as well mark the usable rows.
    if len(possible) == 1 and (named or _marks_a_minority(flags[0], short[flags[0]])):
        return possible[0]
    if not possible:
        return None
    choices = {f"takes '{column}'": [f"data.split_column={column}"] for column in possible}
    raise AmbiguousError.between(
        f"{rows.path}: does a column give the splits?",
        choices | {"makes the splits here": ["data.split_column=false"]},
    )


def _marks_a_minority(column: str, flags: list[str]) -> bool:
    held_out = flags.count("0" if split_named(column) == "train" else "1")
    return len(words(column)) == 2 and words(column)[0] == "is" and 2 * held_out < len(flags)


def _splits(rows: TypedRows, column: str | None, data: DataSpec) -> list[SplitName]:
    if column is None:
        return [each if each and data.split_column is None else "train" for each in rows.splits]
    values = list(map(_text, rows.values(column)))
    meanings = splits_among(set(values))
    if (marked := split_named(column)) and set(values) <= {"0", "1"}:
        meanings = {"1": marked, "0": "test" if marked == "train" else "train"}
    if unknown := set(values) - meanings.keys():
        raise InputError(
            f"{rows.path}: the split '{some_of(sorted(unknown))}' is not train, val or test. If "
            f"'{column}' is no split column, set data.split_column: false"
        )
    return [meanings[value] for value in values]


def _if_few(values: Iterator[Any]) -> list[str] | None:
    """Returns the values as text if few of them differ, and stops reading as soon as more do."""
    distinct: dict[str, str] = {}
    texts = []
    for text in map(_text, values):
        texts.append(distinct.setdefault(text, text))
        if len(distinct) > _MOST_SPLIT_VALUES:
            return None
    return texts


def _text(value: Any) -> str:
    """Spells a value as the cell of a CSV would."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, bool) else value).strip()
