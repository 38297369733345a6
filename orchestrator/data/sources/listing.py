"""A CSV with a row for each image: its label, and its path or its pixels."""

import os
import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import numpy as np

from orchestrator.data.images import SPLITS, Contents, Part, SplitName
from orchestrator.data.sources.folder import split_named
from orchestrator.data.sources.table import Table, plain
from orchestrator.data.values import Values, as_images
from orchestrator.errors import InputError
from orchestrator.spec.data import DataSpec

_LABELS = ("label", "labels", "class", "classname", "category", "target", "y")
_PATHS = tuple(
    f"{thing}{what}" for thing in ("file", "image", "img", "picture", "photo")
    for what in ("", "path", "name", "file", "filename")
)  # fmt: skip
_PATHS += ("path", "paths")
_GROUPS = tuple(f"{g}{end}" for g in ("group", "patient", "subject", "video") for end in ("", "id"))
_SPLITS = ("split", "set", "subset", "partition")
_PIXEL = re.compile(r"(pixel|px|p)?\d+|\d+x\d+")
_LEAST_PIXELS = 4
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class _Columns:
    label: int | None
    path: int | None
    group: int | None
    split: int | None
    pixels: list[int]


def read_csv(file: Path, data: DataSpec, *, labelled: bool = True) -> Contents:
    table = _find_table(file, data, labelled)
    columns = _find_columns(table, data, labelled)
    described = (columns.label, columns.path, columns.group, columns.split)
    lines, cells, blocks, block = [], [], [], []
    for line, row in table.rows():
        lines.append(line)
        cells.append([None if index is None else row[index] for index in described])
        if "" in cells[-1]:
            empty = described[cells[-1].index("")] or 0
            raise InputError(f"{file}:{line}: '{table.header[empty]}' is empty")
        if columns.path is None:
            block.append([row[index] for index in columns.pixels])
        if len(block) == _BLOCK_ROWS:
            blocks.append(_numbers(block, lines[-len(block) :], table))
            block = []
    if not lines:
        raise InputError(f"{file} has no rows under its header")
    labels, paths, groups, splits = (list(map(str, each)) for each in zip(*cells, strict=True))
    images: Values | list[str]
    if columns.path is None:
        blocks += [_numbers(block, lines[-len(block) :], table)] if block else []
        images = as_images(np.concatenate(blocks), data.sides, str(file))
        names = [f"{file.name}:{line}" for line in lines]
    else:
        images, names = _resolved(paths, file, data), paths
    whole = Part("train", images, labels, names, None if columns.group is None else groups)
    notes = []
    if columns.group is not None:
        notes.append(
            f"Rows with the same '{table.header[columns.group]}' share a split that is made here."
        )
    if columns.split is None:
        return Contents([whole], notes=notes)
    chosen = np.array(
        [_split(name, f"{file}:{line}") for name, line in zip(splits, lines, strict=True)]
    )
    parts = [whole.taken(np.flatnonzero(chosen == each), each) for each in SPLITS if each in chosen]
    return Contents(parts, notes=notes)


def listed_pictures(file: Path, data: DataSpec) -> list[str]:
    """The pictures that the CSV names, without reading a CSV of pixels through."""
    if _find_columns(_find_table(file, data, True), data, True).path is None:
        return []
    return [path for part in read_csv(file, data).parts for path in part.images]


def _find_table(file: Path, data: DataSpec, labelled: bool) -> Table:
    labels = {plain(data.label_column)} if data.label_column else set(_LABELS)
    paths = {plain(data.path_column)} if data.path_column else set(_PATHS)

    def has_images(row: list[str]) -> bool:
        return bool(paths & set(map(plain, row))) or len(_pixel_columns(row)) >= _LEAST_PIXELS

    def has_labels(row: list[str]) -> bool:
        return len(row) > 1 and bool(labels & set(map(plain, row)))

    # Half a header is enough to say which column is missing.
    tests = [lambda row: has_images(row) and has_labels(row), has_labels] if labelled else []
    for is_header in (*tests, has_images):
        if table := Table.find(file, is_header):
            return table
    raise InputError(
        f"{file} has no header that names {'a label column, and ' * labelled}a path column or "
        f"pixel0, pixel1, ...; add one, or set data.label_column and data.path_column"
    )


def _find_columns(table: Table, data: DataSpec, labelled: bool) -> _Columns:
    path = table.column(_PATHS, data.path_column, "path_column")
    pixels = _pixel_columns(table.header)
    if path is None and len(pixels) < _LEAST_PIXELS:
        raise InputError(f"{table.path}: which column has the paths? Name it in data.path_column")
    if not labelled:
        return _Columns(None, path, None, None, pixels)
    label = table.column(_LABELS, data.label_column, "label_column")
    if label is None:
        raise InputError(f"{table.path}: which column has the labels? Name it in data.label_column")
    group = table.column(_GROUPS, data.group_column, "group_column")
    split = table.column(_SPLITS, data.split_column, "split_column")
    pixels = [index for index in pixels if index not in (label, group, split)]
    return _Columns(label, path, None if group == label else group, split, pixels)


def _pixel_columns(row: list[str]) -> list[int]:
    """A row of pixel values is no header, and is told by its repeats."""
    found = [index for index, name in enumerate(row) if _PIXEL.fullmatch(plain(name))]
    return found if len({row[index] for index in found}) == len(found) else []


def _numbers(rows: list[list[str]], lines: list[int], table: Table) -> Values:
    try:
        return np.array(rows, np.float32)
    except ValueError:
        numbers = []
    for line, row in zip(lines, rows, strict=True):
        try:
            numbers.append([float(cell.replace(",", ".")) for cell in row])  # A decimal comma.
        except ValueError as error:
            cell = str(error).rpartition(": ")[2]
            raise InputError(f"{table.path}:{line}: the pixel {cell} is not a number") from None
    return np.array(numbers, np.float32)


def _split(name: str, where: str) -> SplitName:
    if split := split_named(name):
        return split
    raise InputError(f"{where}: the split '{name}' is not train, val or test")


def _resolved(paths: list[str], file: Path, data: DataSpec) -> list[str]:
    """One rule serves all rows, so that a missing picture is never matched to a namesake."""
    paths = [path.replace("\\", "/") for path in paths]
    bases = [file.parent / each for each in ("", file.stem, "images")]
    if data.picture_folder:
        # The test set's pictures often have the same names in a folder of their own.
        bases = [*bases[1:2] * (str(file) == data.test_path), Path(data.picture_folder)]
    # Paths from another machine lose the folders that are not here.
    is_foreign = paths[0].startswith("/") or bool(PureWindowsPath(paths[0]).drive)
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False) if is_foreign else ()
    shared = list(takewhile(lambda names: len(set(names)) == 1, levels))
    rules = [(base, cut) for cut in range(len(shared) + 1) for base in bases]

    def apply(rule: tuple[Path, int], path: str) -> str:
        return os.path.join(rule[0], path.split("/", rule[1])[-1])  # noqa: PTH118

    sample = paths[:: max(1, len(paths) // 50)]
    best = max(rules, key=lambda rule: sum(os.path.isfile(apply(rule, p)) for p in sample))  # noqa: PTH113
    return [apply(best, path) for path in paths]
