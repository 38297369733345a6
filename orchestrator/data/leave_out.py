"""Reads the list in `data.leave_out`, and finds the images that it names.

The list is applied after the data has been split, so every other image stays in its split.
"""

import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.data.images import SPLITS, DecodedData, Indices
from orchestrator.data.labels import class_name
from orchestrator.data.sources.tables.table import Table
from orchestrator.errors import SpecError, one_line, some_of
from orchestrator.spec.data import DataSpec
from orchestrator.storage.locations import locate, on_disk

_KEY = "data.leave_out"
_MOST_BYTES = 50 * 10**6
# Our CSV files put this apostrophe before a name that a spreadsheet would run as a formula.
_FORMULA_GUARD = re.compile(r"^'(?=[=+\-@])")


def read_list(data: DataSpec) -> bytes:
    """Returns the content of the spec's list."""
    try:
        with on_disk(locate(str(data.leave_out))) as file, file.open("rb") as opened:
            content = opened.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SpecError(_KEY, f"cannot read {data.leave_out}: {error.strerror or error}") from None
    if len(content) > _MOST_BYTES:
        raise SpecError(_KEY, f"the list may have at most {_MOST_BYTES // 10**6} MB")
    return content


def is_the_list(file: str, data: DataSpec) -> bool:
    """Tells whether a file is the spec's list, or the original of a job's or a sweep's copy."""
    if not data.leave_out or not file.endswith("/" + posixpath.basename(data.leave_out)):
        return False
    return file == data.leave_out or Path(file).read_bytes() == read_list(data)


def listed_rows(decoded: DecodedData, data: DataSpec) -> Indices:
    """Returns the rows of the images that the list names. Each entry must name one image."""
    if not data.leave_out:
        return np.zeros(0, np.int64)
    index, rows, unknown = _NameIndex(decoded, data), [], []
    for line, entry in _entries(data):
        found = index.find(entry)
        if len(names := sorted({index.names[row] for row in found})) > 1:
            problem = f"'{entry}' may be {some_of(names)}; write it as one of those"
            raise SpecError(_KEY, f"{data.leave_out}:{line}: {one_line(problem)}")
        if not found and not entry.startswith("#"):
            unknown.append((line, entry))
        rows += found
    if unknown:
        (line, entry), others = unknown[0], len(unknown) - 1
        problem = f"'{entry}' matches no image" + f", nor do {others:,} later lines" * bool(others)
        example = f"The images have names such as '{index.names[0]}'"
        raise SpecError(_KEY, one_line(f"{data.leave_out}:{line}: {problem}. {example}"))
    return np.unique(np.array(rows, np.int64))


def _entries(data: DataSpec) -> Iterator[tuple[int, str]]:
    """Yields each line with its number or, of a table, each cell of the column `path`."""
    try:
        lines = io.StringIO(read_list(data).decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError:
        raise SpecError(_KEY, f"{data.leave_out} is not UTF-8 text; save it as UTF-8") from None
    with on_disk(locate(str(data.leave_out))) as file:
        if table := Table.by_header(file, _is_header):
            column = [name.lower() for name in table.header].index("path")
            yield from ((line, row[column]) for line, row in table.rows())
        else:
            yield from ((n, line.strip()) for n, line in enumerate(lines, start=1) if line.strip())


def _is_header(row: Sequence[str]) -> bool:
    is_comment = bool(row) and row[0].lstrip().startswith("#")
    return "path" in map(str.lower, row) and not is_comment


class _NameIndex:
    """Finds an image by its name, by the end of that name, or by its whole path."""

    def __init__(self, decoded: DecodedData, data: DataSpec) -> None:
        self.decoded, self.data = decoded, data
        self.names, self.source_names = decoded.distinct_names(), decoded.names()
        self.by_file_name = defaultdict(list)
        for row, name in enumerate(self.names):
            self.by_file_name[posixpath.basename(_normalised(name))].append(row)

    def find(self, entry: str) -> list[int]:
        """Returns the rows that an entry may stand for. An exact name goes before any other."""
        # A file manager's "Copy as path" adds quotes.
        for spelling in map(_normalised, (entry, _FORMULA_GUARD.sub("", entry.strip('"')))):
            rows = self.by_file_name.get(posixpath.basename(spelling), [])
            if exact := [row for row in rows if _normalised(self.names[row]) == spelling]:
                return exact
            end = "/" + re.sub(r"^(\.\./|/)+", "", spelling)
            if found := [row for row in rows if self._whole_path(row).endswith(end)]:
                return found
        return []

    def _whole_path(self, row: int) -> str:
        data, reading = self.data, self.decoded.reading
        is_test = self.decoded.splits[row] == SPLITS.index("test")
        root = Path((is_test and data.test_path) or data.path or "")
        if data.source != "folder":
            root = root.parent / ((reading and reading.picture_folder) or "")
        return "/" + _normalised(str(root / self.source_names[row]))


def _normalised(name: str) -> str:
    return posixpath.normpath(one_line(class_name(name)).strip().replace("\\", "/"))


def without_listed(
    decoded: DecodedData, data: DataSpec, splits: Sequence[Indices]
) -> tuple[DecodedData, list[Indices]]:
    """Takes the listed images out of the rows for training, validation and test.

    The decoded data that it returns has the number of images that each split has lost.
    """
    listed, kept, counts = listed_rows(decoded, data), [], {}
    for name, rows in zip(("train", "validation", "test"), splits, strict=True):
        kept.append(rest := rows[~np.isin(rows, listed)])
        if len(rest) < len(rows):
            counts[name] = len(rows) - len(rest)
            if not len(rest):
                raise SpecError(_KEY, f"leaves none of the {len(rows):,} {name} images")
    return replace(decoded, left_out=counts), kept
