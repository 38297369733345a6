"""Reads a table as people save it: its header if it has one, and its rows with their lines.

A table is a CSV, a list that is separated by spaces, or a file of JSON or Parquet records.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.names import plain
from orchestrator.data.sources.picture_index import PictureIndex
from orchestrator.data.sources.tables.records import RECORD_SUFFIXES, Rows, record_rows
from orchestrator.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *RECORD_SUFFIXES)
_SEPARATORS = ",;\t|"
_FIRST_ROWS = 50
_LONGEST_CELL = 1 << 26
_ID_NAME = re.compile(r"ids?$|^id|key|image|img|file|name|photo|picture")


@dataclass(frozen=True)
class Table:
    """Holds a file's separator and header, and reads its rows."""

    path: Path
    separator: str | None
    """It is None for records, and a space stands for any run of spaces and tabs."""
    header: Sequence[str] = ()
    header_line: int = -1
    has_names: bool = True
    """Without a header in the file, the columns are called 1, 2, 3 and so on."""
    starts_with_path: bool = False
    """Whether the spaces before a picture's extension belong to its path."""
    is_inverted: bool = False
    """Whether it is a JSON object with a list of pictures for each label."""

    @classmethod
    def by_header(cls, path: Path, is_header: Callable[[Sequence[str]], bool]) -> "Table | None":
        """Finds the first row that, under some separator, is a header."""
        candidates: list[Table] = []
        for table in cls._possible_formats(path):
            headers = (
                replace(table, header=row, header_line=line)
                for line, row in table._first_rows(is_lenient=False)
                if (table.separator or line == 0)
                and is_header(row)
                and not any(map(is_picture, row))
            )
            candidates += islice(headers, 1)
        return min(candidates, key=lambda each: (each.header_line, -len(each.header)), default=None)

    @classmethod
    def by_pictures(
        cls, path: Path, pictures: PictureIndex, *, is_lenient: bool = False
    ) -> "Table | None":
        """Finds the rows that name pictures, and takes a row of names above them as the header."""
        formats = cls._possible_formats(path)
        if path.suffix.lower() == ".json":
            formats.append(cls(path, None, is_inverted=True))
        found = [t for each in formats if (t := each._with_header_found(pictures, is_lenient))]
        widest = max(found, key=lambda each: len(each.header), default=None)
        if not formats[0].separator or (widest and len(widest.header) > 1):
            return widest
        spaced = cls(path, " ")
        first = [row for _, row in spaced._first_rows(is_lenient=is_lenient)]
        if any(is_picture(row[0]) or _has_spaced_path(row, pictures) for row in first):
            spaced = replace(spaced, starts_with_path=True)
        return spaced._with_header_found(pictures, is_lenient) or widest

    def rows(self, *, is_lenient: bool = False) -> Rows:
        """Yields each row under the header with its line number, padded to the header's width.

        With `is_lenient`, wrong bytes and rows that are too long are passed over.
        """
        width = len(self.header)
        for line, row in self._all_rows(is_strict=not is_lenient, is_lenient=is_lenient):
            if line <= self.header_line or (self.has_names and row == self.header):
                continue
            if len(row) <= width:
                yield line, row + [""] * (width - len(row))
            elif self.separator == " ":
                yield line, [*row[: width - 1], " ".join(row[width - 1 :])]
            elif not is_lenient:
                raise InputError(
                    f"{self.path}:{line}: {len(row)} values, but the header has {width}"
                )

    def sample(self) -> list[list[str]]:
        """Returns the first rows under the header."""
        return [row for _, row in islice(self.rows(is_lenient=True), _FIRST_ROWS)]

    def picture_columns(self, pictures: PictureIndex) -> list[int]:
        """Returns the columns whose values name the most pictures."""
        # Any column of numbers would match pictures that are called 1.png, 2.png and so on.
        found = {
            index: rank
            for index, rank in _picture_ranks(self.sample(), pictures).items()
            if rank.has_letters
            or (_ID_NAME.search(plain(self.header[index])) if self.has_names else index == 0)
        }
        return [index for index, rank in found.items() if rank == max(found.values())]

    @classmethod
    def _possible_formats(cls, path: Path) -> list["Table"]:
        """Returns the file as a table under each separator that it may have."""
        has_records = path.suffix.lower() in RECORD_SUFFIXES
        return [cls(path, None)] if has_records else [cls(path, each) for each in _SEPARATORS]

    def _with_header_found(self, pictures: PictureIndex, is_lenient: bool) -> "Table | None":
        """Finds the first row that names a picture, and decides whether a header is above it."""
        first = self._first_rows(is_lenient=is_lenient)
        rows = [row for _, row in first]
        if not (ranks := _picture_ranks(rows, pictures)):
            return None
        if first[0][0] == 0:  # Records have their keys as line 0.
            return replace(self, header=rows[0], header_line=0)
        at = max(ranks, key=ranks.__getitem__)
        start = next(n for n, r in enumerate(rows) if r[at:] and _names_picture(r[at], pictures))
        width = len(rows[start])
        # The pictures of the first rows may be missing.
        while start and len(rows[start - 1]) == width and _is_like_a_file(rows[start - 1][at]):
            start -= 1
        line, above = first[start - 1] if start and self.separator else (first[start][0] - 1, [])
        if self.separator == " ":
            # R's tables and CelebA's attributes have no name for their first column.
            if at == 0 and len(above) == width - 1 > 2 and not above[0].startswith("#"):
                above = ["path", *above]
            is_header = len(above) in map(len, rows[start:]) and not above[0].startswith("#")
        else:
            is_header = len(above) >= width
        if is_header:
            return replace(self, header=above, header_line=line)
        all_rows = self._all_rows(is_strict=False, is_lenient=is_lenient)
        widths = {len(row) for number, row in all_rows if number > line}
        # Between spaces, rows of several lengths have labels of several words.
        is_ragged = self.separator == " " and len(widths - {at + 1}) > 1
        names = [str(index + 1) for index in range(at + 2 if is_ragged else max(widths))]
        return replace(self, header=names, header_line=line, has_names=False)

    def _first_rows(self, *, is_lenient: bool) -> list[tuple[int, list[str]]]:
        with suppress(csv.Error):
            return list(islice(self._all_rows(is_strict=False, is_lenient=is_lenient), _FIRST_ROWS))
        return []

    def _all_rows(self, *, is_strict: bool, is_lenient: bool) -> Rows:
        try:
            if not self.separator:
                yield from record_rows(self.path, is_inverted=self.is_inverted)
                return
            for line, row in _text_rows(self.path, self.separator, is_strict, is_lenient):
                yield line, _with_path_joined(row) if self.starts_with_path else row
        except UnicodeDecodeError:
            form = "CSV UTF-8" if self.separator else "UTF-8"
            raise InputError(f"{self.path} is not UTF-8 text; save it as {form}") from None


def _text_rows(path: Path, separator: str, is_strict: bool, is_lenient: bool) -> Rows:
    """Yields the rows that have content, without spaces around values or empty last cells."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))  # A cell may hold an image.
    errors = "replace" if is_lenient else "strict"
    with path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
        lines: Iterator[str] = (x.replace("\t", " ") for x in file) if separator == " " else file
        reader = csv.reader(
            lines, delimiter=separator, strict=is_strict, skipinitialspace=separator != "\t"
        )
        try:
            for cells in reader:
                row = list(map(str.strip, cells))
                while row and not row[-1]:
                    row.pop()
                if row:
                    yield reader.line_num, row
        except csv.Error as error:
            if not is_strict:
                raise
            raise InputError(f"{path}:{reader.line_num}: {error}; is a quote left open?") from None


def _with_path_joined(row: list[str]) -> list[str]:
    """Joins the first cells again where spaces in a picture's path have divided it."""
    end = next((index + 1 for index, cell in enumerate(row) if is_picture(cell)), 1)
    return [" ".join(row[:end]), *row[end:]]


def _has_spaced_path(row: list[str], pictures: PictureIndex) -> bool:
    path = _with_path_joined(row)[0]
    return " " in path and bool(pictures.matches(path))


def _names_picture(cell: str, pictures: PictureIndex) -> bool:
    return is_picture(cell) or bool(pictures.nearest(cell))


def _is_like_a_file(cell: str) -> bool:
    """Tells an id from a column's name by its digits. Pandas calls a column `Unnamed: 0`."""
    return any(map(str.isdecimal, cell)) and not cell.startswith(("#", "Unnamed"))


class _PictureRank(NamedTuple):
    """Ranks a column by how surely it names pictures. Numbers may match by chance."""

    has_letters: bool
    pictures: int


def _picture_ranks(rows: list[list[str]], pictures: PictureIndex) -> dict[int, _PictureRank]:
    """Ranks the columns that have file names or, if there is none, those that have ids."""
    cells = [(index, cell) for row in rows for index, cell in enumerate(row)]
    files = [(index, cell) for index, cell in cells if is_picture(cell)]
    found = defaultdict(set)
    for index, cell in files or (each for each in cells if pictures.nearest(each[1])):
        found[index].add(cell)
    return {
        index: _PictureRank(not all(map(str.isdecimal, named)), len(named))
        for index, named in found.items()
    }
