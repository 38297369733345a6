"""Finds a file inside a folder that says something else about its pictures than the folders do."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from posixpath import basename, dirname, splitext
from typing import Any

from orchestrator.data.sources.columns import GROUP_NAMES, LABEL_NAMES, holds_splits
from orchestrator.data.sources.table import plain

_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json")
_CREDITS = re.compile(r"licen[cs]e|readme|credit|attribution", re.IGNORECASE)
_NO_LABELS = re.compile(r".*(width|height|size|licen[cs]e|author|source|url|date|format|channels)")
_MOST_FILES, _MOST_ROWS, _MOST_JSON_BYTES = 100, 200_000, 50_000_000
_SAMPLED_ROWS = 200

PathOrUrl = tuple[str, str] | None
"""The split and the class that the folders give a picture, if they give it any."""


def contradicting_files(
    root: Path, files: Sequence[str], places: Mapping[str, PathOrUrl]
) -> Iterator[tuple[str, str]]:
    """Yields each such file with what it has: labels, splits or groups.

    The files and the keys of `places` are paths from `root`.
    """
    candidates = [f for f in files if f.lower().endswith(_SUFFIXES) and not _CREDITS.search(f)]
    if not candidates:
        return
    pictures = _Pictures(places)
    # A file that is named after a picture describes only that one.
    candidates = [each for each in candidates if splitext(basename(each))[0] not in pictures.stems]
    for file in sorted(candidates, key=lambda each: each.count("/"))[:_MOST_FILES]:
        if finding := _finding(_rows(root / file), dirname(file), pictures):
            yield file, finding


class _Pictures:
    """Finds the picture that a cell names, by its path, its name, or its name without an ending."""

    def __init__(self, places: Mapping[str, PathOrUrl]) -> None:
        self.places = places
        self.names = self._unique({path: basename(path) for path in places})
        self.stems = {splitext(basename(path))[0] for path in places}
        self.ids = self._unique({path: splitext(basename(path))[0] for path in places})

    def find(self, cell: str, folder: str, *, may_be_id: bool) -> str | None:
        cell = cell.replace("\\", "/").removeprefix("./")
        beside = f"{folder}/{cell}".lstrip("/")
        tails = (beside, cell, cell.partition("/")[2], "/".join(cell.split("/")[-2:]))
        found = next((each for each in tails if each in self.places), None)
        return (
            found or self.names.get(basename(cell)) or (self.ids.get(cell) if may_be_id else None)
        )

    @staticmethod
    def _unique(keys: dict[str, str]) -> dict[str, str]:
        counts = Counter(keys.values())
        return {key: path for path, key in keys.items() if counts[key] == 1}


def _finding(rows: list[list[str]], folder: str, pictures: _Pictures) -> str | None:
    if len(rows) < 2:
        return None
    ((width, count),) = Counter(map(len, rows)).most_common(1)
    if width < 2 or 2 * count < len(rows):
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
    if not has_header:
        header = [""] * width
    places = [pictures.places[path] for path, _ in listed]
    return _difference(places, columns, header, at, is_anywhere=any(pictures.places.values()))


def _difference(
    places: list[PathOrUrl],
    columns: dict[int, list[str]],
    header: list[str],
    at: int,
    *,
    is_anywhere: bool,
) -> str | None:
    """Compares the columns with the folders. `at` is the column that names the pictures."""
    if is_anywhere and not any(places):
        return None  # It is about pictures that are left out anyway.
    splits, classes = ([each and each[index] for each in places] for index in (0, 1))
    split_columns = [index for index, values in columns.items() if holds_splits(values)]
    if not any(_are_alike(values, classes) for values in columns.values()):
        for index, values in columns.items():
            has_few_values = 1 < len(set(values)) <= len(values) / 2
            if any(header):
                is_possible = not _NO_LABELS.fullmatch(header[index])
            else:
                # A list of boxes inside a class folder has coordinates after each name.
                is_possible = abs(index - at) == 1 and (len(header) == 2 or len(set(classes)) > 1)
            is_label = header[index] in LABEL_NAMES or (has_few_values and is_possible)
            if is_label and index not in split_columns:
                return "labels"
    if any(not _are_alike(columns[index], splits) for index in split_columns):
        return "splits"
    if set(splits) == {"train"} and any(header[index] in GROUP_NAMES for index in columns):
        return "groups"
    return None


def _are_alike(values: Sequence[object], others: Sequence[object]) -> bool:
    """Tells whether two columns sort the rows into the same sets, whatever they call those."""
    return len(set(zip(values, others, strict=True))) == len(set(values)) == len(set(others))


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
