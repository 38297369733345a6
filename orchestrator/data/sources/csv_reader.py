"""Reads a CSV that has a row for each image, with its label and its path or its pixels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from orchestrator.data.images import SourceContents, SourcePart, SplitName, TrainingReadOptions
from orchestrator.data.sources.columns import CsvColumns
from orchestrator.data.sources.layout import splits_by_folder
from orchestrator.data.sources.names import split_named
from orchestrator.data.sources.picture_folders import CsvPictureFinder
from orchestrator.data.sources.table import CsvTable
from orchestrator.data.values import Values, as_images
from orchestrator.errors import InputError
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import COLUMNS, DataSpec

_BLOCK_ROWS = 512


def read_csv(
    file: Path,
    data: DataSpec,
    earlier: TrainingReadOptions | None = None,
    *,
    labelled: bool = True,
    needs_labels: bool = True,
) -> SourceContents:
    """Lists a CSV's images.

    Without `labelled`, as for `predict`, only the images are read. Without `needs_labels`, groups
    and splits are read too, and the labels stay empty if no column has them.
    """
    columns = CsvColumns(
        file, data, earlier.reading if earlier else ReadOptions(), labelled=labelled
    )
    lines, cells, pixels = _read_rows(columns)
    label = group = split = None
    if labelled:
        label = columns.label(cells, is_needed=needs_labels)
        split = columns.split(cells, label)
        group = columns.group(label, split)

    def filled(index: int | None) -> list[str]:
        if index is not None and "" in cells[index]:
            line = lines[cells[index].index("")]
            raise InputError(f"{file}:{line}: '{columns.name(index)}' is empty")
        return [""] * len(lines) if index is None else cells[index]

    found = zip(COLUMNS, (label, columns.path, group, split), strict=True)
    reading = ReadOptions(label_file=file.name).updated(**{k: columns.name(i) for k, i in found})
    labels, names, notes = filled(label), filled(columns.path), []
    splits: Sequence[SplitName] = ["train"] * len(lines)
    if split is not None:
        splits = columns.splits_in(split, cells[split], lines)
    elif labelled and columns.path is not None and data.split_column is None:
        splits = splits_by_folder(names, classes=set(labels))
    images: Values | list[str]
    if columns.path is None:
        images, order = as_images(pixels, data, str(file), earlier)
        names = [f"{file.name}:{line}" for line in lines]
        reading = reading.updated(pixel_order=order, column_order=data.column_order)
    else:
        images, folders = _find_pictures(names, splits, file, data, earlier, labelled=labelled)
        reading = reading.updated(picture_folder=os.path.relpath(folders[0], file.parent))
        if len(folders) > 1 or earlier:
            where = " and ".join(f"{os.path.relpath(each)}/" for each in folders)
            notes.append(f"The pictures of {file.name} are read from {where}.")
    if group is not None:
        notes.append(f"Rows with the same '{columns.name(group)}' share a split that is made here.")
    whole = SourcePart("train", images, labels, names, None if group is None else filled(group))
    return SourceContents(whole.divided(splits), notes=notes, reading=reading, files=[str(file)])


def names_pictures(file: Path, data: DataSpec) -> bool:
    """Tells from its header whether the CSV has paths and not pixels."""
    return CsvColumns(file, data, ReadOptions(), labelled=True).path is not None


def _read_rows(columns: CsvColumns) -> tuple[list[int], dict[int, list[str]], Values]:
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


def _find_pictures(
    paths: list[str],
    splits: Sequence[SplitName],
    file: Path,
    data: DataSpec,
    earlier: TrainingReadOptions | None,
    *,
    labelled: bool,
) -> tuple[list[str], list[Path]]:
    """Returns each row's file, and the folders that they were found in."""
    stated = Path(data.picture_folder) if data.picture_folder else None
    usual = file.parent / folder if earlier and (folder := earlier.reading.picture_folder) else None
    is_training = not earlier or file.name == earlier.reading.label_file
    own_split = split_named(file.stem) or ("test" if str(file) == data.test_path else None)
    rows = {s: [row for row, each in enumerate(splits) if each == s] for s in dict.fromkeys(splits)}
    whole = CsvPictureFinder(paths, file, stated, usual)
    several = rows if len(rows) > 1 else {}
    parts = {s: CsvPictureFinder([paths[r] for r in rows[s]], file, stated, usual) for s in several}
    whole.candidates = [
        f for f in whole.candidates if all(f in p.candidates for p in parts.values())
    ]
    # Splits have folders of their own if they repeat each other's names, or no folder has all.
    trained_on = {paths[row] for row in rows.get("train", ())}
    held_out = [path for path, split in zip(paths, splits, strict=True) if split != "train"]
    repeats = 2 * sum(path in trained_on for path in held_out) > len(held_out)
    if len(rows) == 1 or (whole.candidates and not repeats):
        chosen = whole.choose(own_split, is_training=is_training)
        if not (labelled or stated) and own_split == "test" and split_named(chosen.name) == "train":
            raise whole.ambiguous("names pictures that are only in the training folder", [chosen])
        return whole.files_in(chosen), [chosen]

    files, folders = [""] * len(paths), {}
    for split, part in parts.items():
        folders[split] = part.choose(split, is_training=is_training)
        for row, found in zip(rows[split], part.files_in(folders[split]), strict=True):
            files[row] = found
    if repeats and len(set(folders.values())) == 1:
        raise InputError(
            f"{file}: its splits name the very files that are trained on; give each row a path "
            f"that includes its folder"
        )
    return files, list(dict.fromkeys(folders.values()))


def _numbers(rows: list[list[str]], lines: list[int], table: CsvTable) -> Values:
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
