"""Reads a CSV as spreadsheets save it: its header, and its rows with their line numbers."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from orchestrator.errors import InputError

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50


def plain(name: str) -> str:
    """Drops case and punctuation, so that `File Name`, `file_name` and `filename` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


@dataclass(frozen=True)
class CsvTable:
    """Stands for a CSV whose separator and header have been found."""

    path: Path
    separator: str
    header: list[str]
    header_line: int

    @classmethod
    def find(cls, path: Path, is_header: Callable[[list[str]], bool]) -> "CsvTable | None":
        """Finds the first row that, under some separator, is a header."""
        candidates: list[CsvTable] = []
        for separator in _SEPARATORS:
            with suppress(csv.Error):  # Under the wrong separator, a long row is one huge cell.
                first = islice(_rows(path, separator, is_strict=False), _MOST_TITLE_ROWS)
                candidates += islice(
                    (cls(path, separator, r, n) for n, r in first if is_header(r)), 1
                )
        return min(candidates, key=lambda each: (each.header_line, -len(each.header)), default=None)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row under the header with its line number, padded to the header's width."""
        width = len(self.header)
        for line, row in _rows(self.path, self.separator, is_strict=True):
            if line <= self.header_line or row == self.header:
                continue
            if len(row) > width:
                raise InputError(
                    f"{self.path}:{line}: {len(row)} values, but the header has {width}"
                )
            yield line, row + [""] * (width - len(row))


def _rows(path: Path, separator: str, *, is_strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that have content, without spaces around values or empty last cells."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                file, delimiter=separator, strict=is_strict, skipinitialspace=separator != "\t"
            )
            for cells in reader:
                row = list(map(str.strip, cells))
                while row and not row[-1]:
                    row.pop()
                if row:
                    yield reader.line_num, row
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        if not is_strict:
            raise
        raise InputError(f"{path}:{reader.line_num}: {error}; is a quote left open?") from None
