"""Reads a CSV that has a row for each image, with its label and its path or its pixels."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.data.images import SPLITS, Contents, Earlier, Part, SplitName
from orchestrator.data.sources.columns import Columns
from orchestrator.data.sources.names import split_named
from orchestrator.data.sources.picture_folders import find_pictures
from orchestrator.data.sources.table import Table
from orchestrator.data.values import Values, as_images
from orchestrator.errors import InputError
from orchestrator.runs.records.data import Reading
from orchestrator.spec.data import DataSpec

_BLOCK_ROWS = 512


def read_csv(
    file: Path, data: DataSpec, earlier: Earlier | None = None, *, labelled: bool = True
) -> Contents:
    """Lists a CSV's images. Without `labelled`, as for `predict`, it needs no label column."""
    trained = earlier.reading if earlier else Reading()
    columns = Columns(file, data, trained, labelled=labelled)
    lines, cells, pixels = _read_rows(columns)

    def filled(index: int) -> list[str]:
        if "" in cells[index]:
            line = lines[cells[index].index("")]
            raise InputError(f"{file}:{line}: '{columns.name(index)}' is empty")
        return cells[index]

    reading = Reading(path_column=columns.name(columns.path))
    if columns.path is None:
        images, order = as_images(pixels, data, str(file), earlier)
        whole = Part("train", images, [""] * len(lines), [f"{file.name}:{n}" for n in lines])
        reading = reading.updated(pixel_order=order, column_order=data.column_order)
    else:
        whole = Part("train", paths := filled(columns.path), [""] * len(lines), paths)
    parts, notes = [whole], []
    if labelled:
        label = columns.label(cells)
        group, split = columns.group(label), columns.split(cells, label)
        names = {"label_column": label, "group_column": group, "split_column": split}
        reading = reading.updated(**{key: columns.name(index) for key, index in names.items()})
        whole = replace(
            whole, labels=filled(label), groups=None if group is None else filled(group)
        )
        parts = [whole]
        if group is not None:
            notes = [f"Rows with the same '{columns.name(group)}' share a split that is made here."]
        if split is not None:
            chosen = np.array(columns.splits_in(split, cells[split], lines))
            parts = [whole.taken(np.flatnonzero(chosen == s), s) for s in SPLITS if s in chosen]
    if columns.path is not None:
        parts, folders = _with_pictures(parts, file, data, earlier, bool(reading.split_column))
        reading = reading.updated(picture_folder=os.path.relpath(folders[0], file.parent))
        if len(set(folders)) > 1 or earlier:
            found = dict.fromkeys(os.path.join(os.path.relpath(each), "") for each in folders)  # noqa: PTH118
            notes.append(f"The pictures of {file.name} are read from {' and '.join(found)}.")
    return Contents(parts, notes=notes, reading=reading, files=[str(file)])


def names_pictures(file: Path, data: DataSpec) -> bool:
    """Tells from its header whether the CSV has paths and not pixels."""
    return Columns(file, data, Reading(), labelled=True).path is not None


def _read_rows(columns: Columns) -> tuple[list[int], dict[int, list[str]], Values]:
    """Returns each row's line, the values of the columns that hold text, and the pixels."""
    table, lines, blocks, block = columns.table, [], [], []
    texts = sorted(set(range(len(table.header))).difference(columns.pixels))
    cells: dict[int, list[str]] = {index: [] for index in texts}
    for line, row in table.rows():
        lines.append(line)
        for index, values in cells.items():
            values.append(row[index])
        if columns.pixels:
            block.append([row[index] for index in columns.pixels])
        if len(block) == _BLOCK_ROWS:
            blocks.append(_numbers(block, lines[-len(block) :], table))
            block = []
    if not lines:
        raise InputError(f"{table.path} has no rows under its header")
    blocks += [_numbers(block, lines[-len(block) :], table)] if block else []
    return lines, cells, np.concatenate(blocks or [np.empty(0)])


def _with_pictures(
    parts: list[Part], file: Path, data: DataSpec, earlier: Earlier | None, has_splits: bool
) -> tuple[list[Part], list[Path]]:
    """Each split is looked for by itself, as splits often have the same names in other folders."""
    stated = Path(data.picture_folder) if data.picture_folder else None
    usual = earlier and earlier.reading.picture_folder
    # Labelled rows may be held out of train/, but unlabelled ones would only find namesakes there.
    if usual and not parts[0].labels[0] and split_named(usual):
        usual = None
    split: SplitName | None = split_named(file.stem) if earlier else "train"
    if str(file) == data.test_path:
        split = split or "test"
    found = [
        find_pictures(
            list(part.names),
            file,
            part.split if has_splits else split,
            stated,
            file.parent / usual if usual else None,
        )
        for part in parts
    ]
    parts = [replace(part, images=files) for part, (files, _) in zip(parts, found, strict=True)]
    trained_on = {path for part in parts if part.split == "train" for path in part.images}
    for part in parts:
        if part.split != "train" and 2 * sum(p in trained_on for p in part.images) > len(
            part.names
        ):
            raise InputError(
                f"{file}: the {part.split} rows name the very files that are trained on, such as "
                f"{part.images[0]}; give each row a path that includes its folder"
            )
    return parts, [folder for _, folder in found]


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
