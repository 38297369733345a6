"""Finds a file inside a folder that says something else about its pictures than the folders do."""

import csv
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from posixpath import basename, dirname, splitext
from typing import Any, NamedTuple

from orchestrator.data.images import SplitName
from orchestrator.data.sources.columns import GROUP_NAMES, LABEL_NAMES, flagged_split, holds_splits
from orchestrator.data.sources.names import is_only_a_split, split_named
from orchestrator.data.sources.table import plain

_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json")
_CREDITS = re.compile(r"licen[cs]e|readme|credit|attribution", re.IGNORECASE)
_NO_LABELS = re.compile(
    r".*(width|height|size|licen[cs]e|author|photographer|source|url|date|format|channels)"
)
_MOST_FILES, _MOST_ROWS, _MOST_JSON_BYTES = 100, 200_000, 50_000_000
_SAMPLED_ROWS = 200

Place = tuple[SplitName, str] | None
"""The split and the class that the folders give a picture, if they give it any."""


class LabelFiles:
    """Compares the tables and lists inside a folder with what its subfolders say.

    The files and the keys of `places` are paths from `root`.
    """

    def __init__(self, root: Path, files: Sequence[str], places: Mapping[str, Place]) -> None:
        self.findings: dict[str, str] = {}
        """What each file has that the folders do not: labels, splits or groups."""
        self.splits: dict[str, SplitName] = {}
        """The split of each picture that a list such as test.txt names."""
        self.split_lists: list[str] = []
        candidates = [f for f in files if f.lower().endswith(_SUFFIXES) and not _CREDITS.search(f)]
        if not candidates:
            return
        pictures = _Pictures(places)
        has_splits = any(place and place[0] != "train" for place in places.values())
        # A file that is named after a picture describes only that one.
        candidates = [f for f in candidates if PurePosixPath(f).stem not in pictures.stems]
        for file in sorted(candidates, key=lambda each: each.count("/"))[:_MOST_FILES]:
            if not (listing := _listing(_rows(root / file), dirname(file), pictures)):
                continue
            if finding := _difference(listing, places):
                self.findings[file] = finding
            elif is_only_a_split(stem := PurePosixPath(file).stem) and not has_splits:
                self._add_split_list(file, split_named(stem) or "train", listing.paths)

    def _add_split_list(self, file: str, split: SplitName, paths: list[str]) -> None:
        # Lists that overlap belong to several folds, and only the user can choose one.
        if any(self.splits.setdefault(path, split) != split for path in paths):
            self.findings[file] = "splits"
        self.split_lists.append(file)


class _Listing(NamedTuple):
    """Holds the rows of a file that name pictures. `at` is the column that names them."""

    paths: list[str]
    columns: dict[int, list[str]]
    header: list[str]
    at: int


class _Pictures:
    """Finds the picture that a cell names, by its path, its name, or its name without an ending."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self.places = places
        self.names = self._unique({path: basename(path) for path in places})
        self.stems = {splitext(basename(path))[0] for path in places}
        tails = {
            path: "/".join(splitext(path)[0].split("/")[-2:]) for path in places if "/" in path
        }
        self.bare_paths = self._unique(tails)
        self.ids = self._unique({path: splitext(basename(path))[0] for path in places})

    def find(self, cell: str, folder: str, *, may_be_id: bool) -> str | None:
        cell = cell.replace("\\", "/").removeprefix("./")
        beside = f"{folder}/{cell}".lstrip("/")
        if without_ending := self.bare_paths.get("/".join(cell.split("/")[-2:])):
            return without_ending
        tails = (beside, cell, cell.partition("/")[2], "/".join(cell.split("/")[-2:]))
        found = next((each for each in tails if each in self.places), None)
        return (
            found or self.names.get(basename(cell)) or (self.ids.get(cell) if may_be_id else None)
        )

    @staticmethod
    def _unique(keys: dict[str, str]) -> dict[str, str]:
        counts = Counter(keys.values())
        return {key: path for path, key in keys.items() if counts[key] == 1}


def _listing(rows: list[list[str]], folder: str, pictures: _Pictures) -> _Listing | None:
    if len(rows) < 2:
        return None
    ((width, count),) = Counter(map(len, rows)).most_common(1)
    if 2 * count < len(rows):
        return None
    rows = [row for row in rows if len(row) == width]
    header = list(map(plain, rows[0]))

    def named(index: int, some: list[list[str]]) -> list[tuple[str, list[str]]]:
        # Any column of numbers would match pictures that are called 1.png, 2.png and so on.
        may_be_id = bool(re.search("id$|image|file|name", header[index]))
        found = ((pictures.find(row[index], folder, may_be_id=may_be_id), row) for row in some)
        return [(path, row) for path, row in found if path]

    sample = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    at = max(range(width), key=lambda index: len(named(index, sample)))
    if 2 * len(named(at, sample)) < len(sample):
        return None
    has_header, listed = not named(at, rows[:1]), named(at, rows)
    columns = {index: [row[index] for _, row in listed] for index in range(width) if index != at}
    return _Listing([path for path, _ in listed], columns, rows[0] if has_header else [], at)


def _difference(listing: _Listing, known: Mapping[str, Place]) -> str | None:
    """Compares the columns with the folders, and names what they add or contradict."""
    places, columns = [known[path] for path in listing.paths], listing.columns
    if not any(places) and any(known.values()):
        return None  # It is about pictures that are left out anyway.
    splits, classes = ([each and each[index] for each in places] for index in (0, 1))
    header, spans_classes = dict(enumerate(listing.header)), len(set(classes)) > 1
    groups = {index for index in columns if plain(header.get(index, "")) in GROUP_NAMES}
    split_columns = {
        index
        for index, values in columns.items()
        if holds_splits(values) or flagged_split(header.get(index, ""), values)
    }
    if not any(_are_alike(values, classes) for values in columns.values()):
        for index in columns.keys() - split_columns - groups:
            name, values = plain(header.get(index, "")), columns[index]
            # A list of boxes inside a class folder has coordinates after each name.
            is_beside = abs(index - listing.at) == 1 and (len(columns) == 1 or spans_classes)
            is_possible = not _NO_LABELS.fullmatch(name) if header else is_beside
            if name in LABEL_NAMES or (is_possible and 1 < len(set(values)) <= len(values) / 2):
                return "labels"
    if any(not _are_alike(columns[index], splits) for index in split_columns):
        return "splits"
    return "groups" if groups and set(splits) == {"train"} else None


def _are_alike(values: Sequence[str], others: Sequence[str | None]) -> bool:
    """Tells whether two columns sort the rows into the same sets, and do not just swap names."""
    pairs, names = set(zip(values, others, strict=True)), set(others)
    is_swapped = any(value != other and value in names for value, other in pairs)
    # Folders 1 to 10 may well have the labels 0 to 9.
    is_numbered = all(value.isdecimal() for value, _ in pairs)
    return len(pairs) == len(set(values)) == len(names) and (is_numbered or not is_swapped)


def _rows(file: Path) -> list[list[str]]:
    """Reads leniently, because the file is only evidence. One that is no table has no rows."""
    with (
        suppress(OSError, ValueError, csv.Error, RecursionError),
        file.open(encoding="utf-8-sig", errors="replace", newline="") as text,
    ):
        if file.suffix.lower() == ".jsonl":
            return _json_rows([json.loads(x) for x in islice(text, _MOST_ROWS) if x.strip()])
        if file.suffix.lower() == ".json":
            return _json_rows(json.loads(text.read(_MOST_JSON_BYTES)))
        start = text.read(1 << 14)
        text.seek(0)
        separator = max(",;\t|", key=start.count)
        separator = separator if 2 * start.count(separator) >= start.count("\n") else " "
        if start.count(separator, 0, start.find("\n")) > _SAMPLED_ROWS:
            return []  # These are pixels or features, and reading them would take long.
        rows = csv.reader(text, delimiter=separator, skipinitialspace=separator != "\t")
        return [[cell.strip() for cell in row] for row in islice(rows, _MOST_ROWS) if any(row)]
    return []


def _json_rows(content: Any) -> list[list[str]]:
    """Makes rows of a list of records, or of a mapping from pictures to their labels."""
    if isinstance(content, dict):
        return [[name, str(label)] for name, label in content.items()]
    if not (isinstance(content, list) and content and all(isinstance(x, dict) for x in content)):
        return []
    return [list(content[0]), *([str(each.get(key)) for key in content[0]] for each in content)]
