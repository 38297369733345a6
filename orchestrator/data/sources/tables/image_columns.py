"""Finds a table's header, and the columns that have its images as paths or as pixels."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.data.sources.names import plain
from orchestrator.data.sources.picture_index import PictureIndex
from orchestrator.data.sources.tables.columns import Columns
from orchestrator.data.sources.tables.label_columns import LABEL_NAMES
from orchestrator.data.sources.tables.pixel_columns import (
    PIXEL_CELLS,
    is_header_of_pixels,
    pixel_cell,
    pixel_columns,
)
from orchestrator.data.sources.tables.table import Table
from orchestrator.errors import InputError
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

_PATHS = tuple(
    f"{thing}{what}" for thing in ("file", "image", "img", "picture", "photo")
    for what in ("", "path", "name", "file", "filename")
)  # fmt: skip
_PATHS += ("path", "paths")


class CsvColumns(Columns):
    """Opens a table, and finds the columns of its images from the first rows."""

    def __init__(
        self, file: Path, data: DataSpec, trained: ReadOptions, pictures: PictureIndex
    ) -> None:
        self.table = _find_table(file, data, trained, pictures)
        super().__init__(file, self.table.header, data, trained, self.table.has_names)
        self.path = self.named("path_column", _PATHS)
        self.pixel_cell = pixel_cell(self.table, self.path, pictures, bool(data.path_column))
        """The column that has a whole image in each cell, as numbers between spaces."""
        self.pixels: list[int] = []
        if self.pixel_cell is not None:
            self.path, self.pixels = None, [self.pixel_cell]
        elif self.path is None and self.table.has_names:
            stated = (data.label_column, data.group_column, data.split_column, trained.label_column)
            others = {plain(name) for each in stated for name in _listed(each)}
            self.pixels = pixel_columns(
                self.table, others, data.column_order or trained.column_order
            )
        if self.path is None and not self.pixels:
            self.path = self._path_by_values(pictures)

    def _path_by_values(self, pictures: PictureIndex) -> int:
        question = f"{self.source}: which column has the paths?"
        if not self.table.sample():
            raise InputError(f"{self.source} has no rows under its header")
        if not (found := self.table.picture_columns(pictures)):
            raise InputError(
                f"{question} None names a picture near it; set data.path_column and "
                f"data.picture_folder"
            )
        cells = dict(enumerate(zip(*self.table.sample(), strict=True)))
        if len({cells[index] for index in found}) > 1:
            raise self.ambiguous(question, "path_column", [[index] for index in found], cells)
        return found[0]


def _find_table(file: Path, data: DataSpec, trained: ReadOptions, pictures: PictureIndex) -> Table:
    def names(key: str, usual: Sequence[str]) -> set[str]:
        chosen = _listed(getattr(data, key)) + _listed(getattr(trained, key))
        # A number is the name of a column without a header, and may be any row's value.
        return {*(plain(name) for name in chosen if not name.isdecimal()), *usual}

    labels = names("label_column", (*LABEL_NAMES, "y"))
    paths = names("path_column", _PATHS + PIXEL_CELLS)

    def has_images(row: Sequence[str]) -> bool:
        return bool(paths & set(map(plain, row))) or is_header_of_pixels(row)

    def has_labels(row: Sequence[str]) -> bool:
        return len(row) > 1 and bool(labels & set(map(plain, row)))

    table = (
        Table.by_header(file, lambda row: has_images(row) and has_labels(row))
        or Table.by_header(file, has_images)
        or Table.by_pictures(file, pictures)
        # Half a header is enough to say which column is missing.
        or Table.by_header(file, has_labels)
    )
    if table is None:
        raise InputError(
            f"{file} names no pictures that are near it, and has no header with a path column "
            f"or pixel0, pixel1, ...; add one, or set data.path_column and data.picture_folder"
        )
    return table


def _listed(names: str | list[str] | bool | None) -> list[str]:
    return names if isinstance(names, list) else [names] if isinstance(names, str) else []
