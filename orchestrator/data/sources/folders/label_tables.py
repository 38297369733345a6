"""Chooses among the tables inside a folder, and reads those that have its labels as one dataset."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import PurePosixPath
from posixpath import dirname, splitext

from orchestrator.data.images import (
    Label,
    SourceContents,
    SourcePart,
    SplitName,
    TrainingReadOptions,
)
from orchestrator.data.sources.folders.label_files import LabelFiles, Listing
from orchestrator.data.sources.folders.layout import splits_by_folder
from orchestrator.data.sources.names import meaningful_words, plain, split_of_path, words
from orchestrator.data.sources.tables.reader import read_csv
from orchestrator.errors import AmbiguousError, some_of
from orchestrator.spec.data import DataSpec

_MOST_CHOICES = 6
_LEAST_PLACEHOLDERS = 3


def label_tables(found: LabelFiles, data: DataSpec) -> list[str]:
    """Returns the one table that has labels, or one for each split or part of the pictures."""
    listings = [each for each in found.listings.values() if not each.has_predictions]
    stated = [data.label_column] if isinstance(data.label_column, str) else data.label_column or []
    with_stated = [
        e for e in listings if set(map(plain, stated)) <= set(map(plain, e.table.header))
    ]
    if stated and with_stated:
        listings = with_stated
    else:
        listings = [each for each in listings if each.label_options]
        # Beside a table of labels, one about the same pictures has facts such as age or camera.
        labelled = {path for each in listings if each.names_its_labels for path in each.paths}
        listings = [
            each
            for each in listings
            if each.names_its_labels or 2 * len(labelled & set(each.paths)) <= len(set(each.paths))
        ]
    listings = _without_repeats(listings)
    # Tables compete if they share most of their pictures, or differ in columns within a split.
    counts = Counter(path for each in listings for path in set(each.paths))
    forms = {(split_of_path(each.file) or "train", *sorted(each.table.header)) for each in listings}
    is_shared = any(2 * sum(counts[p] > 1 for p in e.paths) > len(e.paths) for e in listings)
    if is_shared or len(forms) > len({form[0] for form in forms}):
        offered = sorted(listings, key=lambda each: _is_held_out(each.file))[:_MOST_CHOICES]
        choices = {
            f"reads {each.file}, with the columns {some_of(each.table.header)}": [
                f"data.label_file={each.file}"
            ]
            for each in offered
        }
        raise AmbiguousError.between(f"{found.root} has several tables with labels.", choices)
    return [each.file for each in listings]


def with_other_splits(file: str, found: LabelFiles) -> list[str]:
    """Returns a table and those that are named alike for other splits, as test.csv is."""

    def form(path: str) -> tuple[tuple[str, ...], str]:
        return meaningful_words([splitext(path)[0]])[1], PurePosixPath(path).suffix

    if not (split := split_of_path(file)):
        return [file]
    alike = [
        each
        for each in found.listings.values()
        if form(each.file) == form(file) and split_of_path(each.file) != split and each.columns
    ]
    return [file, *(each.file for each in _without_repeats(alike))]


def read_tables(
    found: LabelFiles,
    tables: Sequence[str],
    excluded: Collection[str],
    data: DataSpec,
    earlier: TrainingReadOptions | None,
    *,
    labels_by_folder: bool,
) -> SourceContents:
    """Reads the tables. With `labels_by_folder`, the folders give the labels if no column does."""
    first, *others = sorted(tables, key=_is_held_out)
    main = read_csv(
        found.root / first,
        data,
        earlier,
        needs_labels=not labels_by_folder,
        pictures=found.pictures,
    )
    read, notes = {first: main}, list(main.notes)
    for file in others:
        if other := _read_alike(found, file, main, data):
            read[file] = other
        else:
            notes.append(f"Left out, as it has no labels: {file}.")
    if len(read) > 1:
        notes.append(f"The labels are read from {some_of(list(read))}.")
    columns = list({name: None for each in read.values() for name in each.label_columns or ()})
    row_splits, lists = _splits(found, read, data)
    splits = iter(row_splits)
    # An id whose file is left out keeps no extension.
    gone = {*excluded, *(splitext(path)[0] for path in excluded)}
    parts: list[SourcePart] = []
    for contents in read.values():
        for part in contents.parts:
            names = list(map(found.relative, part.images))
            labels = _in_columns(part.labels, contents.label_columns, columns)
            kept: list[SplitName | None] = list(islice(splits, len(names)))
            if main.reading.label_column is None:
                labels = [place[1] if (place := found.places.get(name)) else "" for name in names]
                kept = [split if label else None for split, label in zip(kept, labels, strict=True)]
            kept = [None if n in gone else split for n, split in zip(names, kept, strict=True)]
            parts += replace(part, names=names, labels=labels).divided(kept)
    if lists:
        notes.append(f"The splits are read from {some_of(lists)}.")
    reading = main.reading.updated(
        label_file=first, picture_folder=None, label_column=columns or main.reading.label_column
    )
    files = [str(found.root / file) for file in (*tables, *lists)]
    return SourceContents(parts, None, notes, reading, files, columns or None)


def with_listed_splits(
    found: LabelFiles, paths: list[str], splits: list[SplitName], used: Collection[str] = ()
) -> tuple[list[SplitName], list[str]]:
    """Moves training pictures to the split that a list names, and returns those lists too."""
    known = set(paths)
    files = [
        file
        for file, listing in found.listings.items()
        if file not in used and not listing.has_predictions and not known.isdisjoint(listing.paths)
    ]
    listed = found.listed_splits(files)
    if listed.overlapping:
        raise AmbiguousError.between(
            f"{found.root}: {some_of(listed.files)} put a picture into several splits; "
            f"data.exclude can leave some of them out.",
            {"makes the splits here": ["data.split_column=false"]},
        )
    moved = []
    for path, split in zip(paths, splits, strict=True):
        new = listed.splits.get(path, split) if split == "train" else split
        # A list of test pictures that were not downloaded may match their namesakes in train/.
        is_namesake = new == "test" and split_of_path(dirname(path)) == "train"
        moved.append(split if is_namesake else new)
    return moved, listed.files if moved != splits else []


def _splits(
    found: LabelFiles, read: dict[str, SourceContents], data: DataSpec
) -> tuple[list[SplitName], list[str]]:
    """Returns each row's split, and the lists that gave any of them.

    A column goes before the table's name, and that before the pictures' folders.
    """
    rows = [
        (file, part.split, found.relative(path))
        for file, contents in read.items()
        for part in contents.parts
        for path in part.images
    ]
    paths = [path for _, _, path in rows]
    named = {file: split_of_path(file) for file in read}
    # A table may be called test.csv and yet be the only one.
    is_divided = len({split or "train" for split in named.values()}) > 1
    splits: list[SplitName] = []
    for (file, own, _), by_folder in zip(rows, splits_by_folder(paths), strict=True):
        by_name = named[file] if is_divided else None
        by_column = own if read[file].reading.split_column else None
        splits.append(by_column or by_name or by_folder)
    lists: list[str] = []
    if data.split_column is None and not any(e.reading.split_column for e in read.values()):
        splits, lists = with_listed_splits(found, paths, splits, read)
    return splits, lists


def _read_alike(
    found: LabelFiles, file: str, main: SourceContents, data: DataSpec
) -> SourceContents | None:
    """Reads another table as the main one was read, or returns None if it has no labels."""
    has_own_flags = bool(main.label_columns and not data.label_column)
    # A split may lack a class, and with it that column.
    reading = main.reading.updated(label_column=None) if has_own_flags else main.reading
    listing = found.listings.get(file)
    other = read_csv(
        found.root / file,
        data.model_copy(update={"label_column": None, "split_column": data.split_column and None}),
        TrainingReadOptions(reading.updated(picture_folder=None), []),
        needs_labels=has_own_flags and bool(listing and any(o[1:] for o in listing.label_options)),
        pictures=found.pictures,
    )
    if main.reading.label_column is None:
        return other
    labels = other.labels()
    distinct = set(labels)
    if main.label_columns and set(main.label_columns).isdisjoint(other.label_columns or ()):
        return None
    is_same = other.reading.label_column == main.reading.label_column
    if not (is_same or main.label_columns or distinct.issubset(main.labels())):
        return None
    # Competitions fill the test set's column with nothing, or with one number such as 0 or -1.
    is_constant = len(distinct) == 1 and not any(map(str.isalpha, "".join(labels[0])))
    are_placeholders = is_constant and (len(labels) >= _LEAST_PLACEHOLDERS or not labels[0])
    return (
        None if (are_placeholders and split_of_path(file) == "test") or distinct == {""} else other
    )


def _in_columns(labels: Sequence[Label], own: list[str] | None, columns: list[str]) -> list[Label]:
    """Rewrites flags from a table's `own` columns to all columns, with 0 in those it lacks."""
    if not own or own == columns:
        return list(labels)
    places = [own.index(name) if name in own else None for name in columns]
    return [tuple("0" if at is None else label[at] for at in places) for label in labels]


def _without_repeats(listings: list[Listing]) -> list[Listing]:
    """Drops each table whose rows are all in the others, as those of trainval.txt are."""
    if len(listings) < 2:
        return listings
    rows = {e.file: set(zip(e.paths, *e.columns.values(), strict=True)) for e in listings}
    counts = Counter(row for each in rows.values() for row in each)
    # Tables that are named for one split are the last to go, since their names say more.
    for file in sorted(rows, key=lambda f: bool(split_of_path(f)) and "trainval" not in words(f)):
        if rows[file] and all(counts[row] > 1 for row in rows[file]):
            counts.subtract(rows.pop(file))
    return [each for each in listings if each.file in rows]


def _is_held_out(file: str) -> bool:
    return split_of_path(file) not in (None, "train")
