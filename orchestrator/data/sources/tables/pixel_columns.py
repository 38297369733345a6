"""Finds the pixels in a table: a column for each pixel, or one cell with all of an image's."""

import re
from collections.abc import Collection, Sequence

from orchestrator.data.sources.names import plain
from orchestrator.data.sources.picture_index import PictureIndex
from orchestrator.data.sources.tables.table import Table
from orchestrator.errors import AmbiguousError

PIXEL_CELLS = ("pixels", "pixel", "pixelvalues", "pixeldata")
_PIXEL = re.compile(r"(pixel|px|p)?\d+|\d+x\d+")
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")
_BETWEEN_PIXELS = str.maketrans("[],", "   ")
_LEAST_PIXELS = 4


def is_header_of_pixels(row: Sequence[str]) -> bool:
    """Tells whether a row names pixels. Bare numbers must run on, unlike the corners of a box."""
    names = [row[index] for index in _named_as_pixels(row)]
    numbers = [float(name) for name in names if name.isdecimal()]
    is_scattered = len(numbers) == len(names) > 0 and max(numbers) - min(numbers) >= len(names)
    return len(names) >= _LEAST_PIXELS and not is_scattered


def pixel_columns(table: Table, others: Collection[str], order: str | None) -> list[int]:
    """Returns the columns with one pixel each, in order. `others` are names that are taken.

    Sorting the columns as text, as pandas may, puts pixel10 before pixel2.
    """
    header = table.header
    placed = [index for index in _named_as_pixels(header) if plain(header[index]) not in others]
    if len(placed) < _LEAST_PIXELS:
        return []
    named = sorted(placed, key=lambda i: [int(n) for n in re.findall(r"\d+", header[i])])
    if order == "unknown" and named != placed:
        raise AmbiguousError.between(
            f"{table.path} has its pixel columns out of order, and this run did not record the "
            f"order that it was trained with.",
            {
                "sorts them by their numbers": ["data.column_order=name"],
                "takes them as they stand": ["data.column_order=position"],
            },
        )
    return placed if order == "position" else named


def pixel_cell(
    table: Table, path: int | None, pictures: PictureIndex, is_path_stated: bool
) -> int | None:
    """Finds the column of whole images, unless the column `path` names files that are there."""
    named = [index for index, name in enumerate(table.header) if plain(name) in PIXEL_CELLS]
    for index in named + ([] if path is None else [path]):
        for row in table.sample()[:1]:
            values = pixel_values(row[index])
            if len(values) < _LEAST_PIXELS or not all(map(_NUMBER.fullmatch, values)):
                continue
            if path is None or path == index or not (is_path_stated or pictures.nearest(row[path])):
                return index
    return None


def pixel_values(cell: str) -> list[str]:
    """Splits a cell that holds a whole image into its numbers."""
    return cell.translate(_BETWEEN_PIXELS).split()


def _named_as_pixels(row: Sequence[str]) -> list[int]:
    """A row of pixel values is no header, and is told by its repeats."""
    found = [index for index, name in enumerate(row) if _PIXEL.fullmatch(plain(name))]
    return found if len({row[index] for index in found}) == len(found) else []
