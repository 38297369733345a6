"""Finds the tables inside a folder that name its pictures, and compares them with the folders."""

import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from posixpath import basename, dirname, splitext
from typing import NamedTuple

from orchestrator.data.images import SplitName
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.names import (
    is_only_a_split,
    plain,
    split_named,
    split_of_path,
    splits_among,
    words,
)
from orchestrator.data.sources.picture_index import PictureIndex
from orchestrator.data.sources.tables.label_columns import (
    ABOUT_THE_FILE,
    GROUP_NAMES,
    LABEL_NAMES,
    USUAL_LABELS,
    are_flags,
    are_one_hot,
    has_label_word,
    label_options,
    other_label_names,
)
from orchestrator.data.sources.tables.split_columns import (
    flagged_splits,
    holds_splits,
    numbered_splits,
)
from orchestrator.data.sources.tables.table import TABLE_SUFFIXES, Table
from orchestrator.errors import InputError

_CREDITS = re.compile(r"licen[cs]e|readme|credit|attribution", re.IGNORECASE)
_PREDICTIONS = re.compile(r"submission|submit|predict|(?<![a-z])preds?(?![a-z])", re.IGNORECASE)
_MOST_OTHER_FILES, _MOST_COLUMNS, _MOST_JSON_BYTES = 100, 200, 50_000_000
_MOST_NAMESAKES = 8

Place = tuple[SplitName, str] | None
"""The split and the class that the folders give a picture, if they give it any."""


@dataclass(frozen=True)
class Listing:
    """Holds the rows of a file that name pictures."""

    file: str
    table: Table
    path_column: int
    """The column that names them. `columns` has the others."""
    paths: list[str]
    columns: dict[int, list[str]]

    @cached_property
    def label_options(self) -> list[list[int]]:
        """Returns the columns, or sets of columns, that may hold labels."""
        names = (*USUAL_LABELS, *other_label_names(self.table.header))
        if named := [[i] for i in self.columns if plain(self.table.header[i]) in names]:
            return named
        if not self.paths:  # Only reading it in full tells which of several namesakes it means.
            return [[index] for index in self.columns]
        table, cells = self.table, self.columns | {self.path_column: self.paths}
        return label_options(table.header, cells, self.path_column, has_names=table.has_names)[0]

    @property
    def names_its_labels(self) -> bool:
        """Tells whether the header says that there are labels, or there is a column per class."""
        return any(
            are_one_hot(self.columns, option)
            if option[1:]
            else _names_label(self.table.header[option[0]])
            for option in self.label_options
        )

    @property
    def has_predictions(self) -> bool:
        """Tells a sample submission or a model's predictions, which look like labels."""
        return bool(_PREDICTIONS.search(basename(self.file))) or "confidence" in self.table.header

    def splits(self) -> list[SplitName]:
        """Returns each row's split if a column or the file's name gives it, and else nothing."""
        for index, values in self.columns.items():
            named = splits_among(set(values)) if holds_splits(values) else {}
            if meanings := named or numbered_splits(self.table.header[index], values):
                return [meanings.get(value, "train") for value in values]
        stem = PurePosixPath(self.file).stem
        if is_only_a_split(stem) and not {"trainval", "trainvalid"} & set(words(stem)):
            return [split_named(stem) or "train"] * len(self.paths)
        return []


class LabelFiles:
    """Compares the tables and lists inside a folder with what its subfolders say.

    The files and the keys of `places` are paths from `root`.
    """

    def __init__(self, root: Path, files: Sequence[str], places: Mapping[str, Place]) -> None:
        self._start = os.path.join(os.path.abspath(root), "")  # noqa: PTH100, PTH118
        self.root, self.places = root, places
        self.pictures = PictureIndex((self._start + path for path in places), is_complete=True)
        self.listings = {each.file: each for each in self._listings(files)}
        differences = {f: _difference(each, places) for f, each in self.listings.items()}
        self.findings = {file: found for file, found in differences.items() if found}
        """What each file has that the folders do not: labels, splits or groups."""

    def relative(self, path: str) -> str:
        """Returns a picture's path from the root."""
        return os.path.abspath(path).removeprefix(self._start)  # noqa: PTH100

    def listed_splits(self, files: Sequence[str]) -> "ListedSplits":
        """Gathers the splits that these files give, by their names or in a column."""
        found = ListedSplits({}, [], [])
        for listing in (self.listings[file] for file in files):
            if not (splits := listing.splits()):
                continue
            pairs = zip(listing.paths, splits, strict=True)
            if any(found.splits.setdefault(path, split) != split for path, split in pairs):
                found.overlapping.append(listing.file)
            found.files.append(listing.file)
        return found

    def unplaced_labels(self) -> Iterator[tuple[str, dict[str, Place]]]:
        """Yields each file that gives known classes to held-out pictures in no class folder."""
        classes = {place[1] for place in self.places.values() if place}
        for file, listing in self.listings.items():
            if listing.has_predictions or any(self.places[path] for path in listing.paths):
                continue
            columns = (listing.columns[each[0]] for each in listing.label_options if not each[1:])
            fitting = [each for each in columns if len(set(each)) > 1 and classes.issuperset(each)]
            if len(fitting) != 1 or len(set(listing.paths)) < len(listing.paths):
                continue
            split = split_of_path(file) or split_of_path(dirname(listing.paths[0]))
            if split and split != "train":
                pairs = zip(listing.paths, fitting[0], strict=True)
                yield file, {path: (split, label) for path, label in pairs}

    def _listings(self, files: Sequence[str]) -> Iterator[Listing]:
        tables = [f for f in files if f.lower().endswith(TABLE_SUFFIXES) and not _CREDITS.search(f)]
        # A file that is named after a picture describes only that one.
        stems = {splitext(basename(path))[0] for path in self.places} if tables else set()
        tables = [file for file in tables if PurePosixPath(file).stem not in stems]
        others = 0
        for file in sorted(tables, key=lambda each: each.count("/")):
            listing = None
            # A file that cannot be read is no evidence.
            with suppress(OSError, InputError, csv.Error):
                listing = self._listing(file)
            if listing:
                yield listing
            elif (others := others + 1) == _MOST_OTHER_FILES:
                return

    def _listing(self, file: str) -> Listing | None:
        path = self.root / file
        if not path.is_file() or (
            path.suffix == ".json" and path.stat().st_size > _MOST_JSON_BYTES
        ):
            return None
        table = Table.by_pictures(path, self.pictures, is_lenient=True)
        if not (table and (found := table.picture_columns(self.pictures))):
            return None
        at, first = found[0], table.sample()[0]
        if len(first) > _MOST_COLUMNS and not are_flags(first[at + 1 :]):
            return None  # These are pixels or features, and reading them would take long.
        rows = [row for _, row in table.rows(is_lenient=True)]
        cells = {row[at] for row in rows}
        if 2 * sum(bool(self.pictures.nearest(cell)) for cell in cells) < len(cells):
            return None
        if not table.has_names and _names_numbers(rows):
            return None
        paths = {cell: self._find(cell, file) for cell in cells}
        rows = [row for row in rows if paths[row[at]]]
        columns = {i: [row[i] for row in rows] for i in range(len(first)) if i != at}
        return Listing(file, table, at, [paths[row[at]] for row in rows], columns)

    def _find(self, cell: str, file: str) -> str:
        """Returns the picture that a cell names, or nothing. Of namesakes, it is the file's own."""
        found = self.pictures.nearest(cell)
        for folder in (dirname(file), ""):
            if len(found) > 1:
                found = self.pictures.matches(os.path.join(self._start, folder, cell)) or found  # noqa: PTH118
        paths = [each.removeprefix(self._start) for each in found[:_MOST_NAMESAKES]]
        if 1 < len(found) <= _MOST_NAMESAKES:
            paths = [each for each in paths if split_of_path(dirname(each)) == split_of_path(file)]
        return paths[0] if len(paths) == 1 else ""


class ListedSplits(NamedTuple):
    """Holds the split of each picture that a list such as test.txt names."""

    splits: dict[str, SplitName]
    files: list[str]
    overlapping: list[str]
    """Lists that overlap belong to several folds, and only the user can choose one."""


def _difference(listing: Listing, known: Mapping[str, Place]) -> str | None:
    """Compares the columns with the folders, and names what they add or contradict."""
    places, columns = [known[path] for path in listing.paths], listing.columns
    if not places or listing.has_predictions or (not any(places) and any(known.values())):
        return None  # It is about pictures that are left out anyway, or has no true labels.
    splits, classes = ([each and each[index] for each in places] for index in (0, 1))
    header = dict(enumerate(listing.table.header)) if listing.table.has_names else {}
    spans_classes = len(set(classes)) > 1
    groups = {index for index in columns if plain(header.get(index, "")) in GROUP_NAMES}
    split_columns = {
        index
        for index, values in columns.items()
        if holds_splits(values) or flagged_splits(header.get(index, ""), values)
    }
    if not any(_are_alike(values, classes) for values in columns.values()):
        for index in columns.keys() - split_columns - groups:
            name, values = plain(header.get(index, "")), columns[index]
            # A list of boxes inside a class folder has coordinates after each name.
            is_beside = abs(index - listing.path_column) == 1 and (
                len(columns) == 1 or spans_classes
            )
            is_possible = not ABOUT_THE_FILE.fullmatch(name) if header else is_beside
            if name in LABEL_NAMES or (is_possible and 1 < len(set(values)) <= len(values) / 2):
                return "labels"
    if any(not _are_alike(columns[index], splits) for index in split_columns):
        return "splits"
    return "groups" if groups and set(splits) == {"train"} else None


def _names_numbers(rows: list[list[str]]) -> bool:
    """Tells a list of classes, such as `1 cat` and `2 dog`, whose numbers match 1.jpg and 2.jpg."""
    is_numbered = all(row[0].isdecimal() for row in rows) and not any(map(is_picture, rows[0]))
    names = {row[-1] for row in rows if row[-1][:1].isalpha()}
    return is_numbered and len(names) == len(rows)


def _names_label(name: str) -> bool:
    return plain(name) in LABEL_NAMES or has_label_word(name)


def _are_alike(values: Sequence[str], others: Sequence[str | None]) -> bool:
    """Tells whether two columns sort the rows into the same sets, and do not just swap names."""
    pairs, names = set(zip(values, others, strict=True)), set(others)
    is_swapped = any(value != other and value in names for value, other in pairs)
    # Folders 1 to 10 may well have the labels 0 to 9.
    is_numbered = all(value.isdecimal() for value, _ in pairs)
    return len(pairs) == len(set(values)) == len(names) and (is_numbered or not is_swapped)
