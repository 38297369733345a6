"""Reads a table that has a row for each image, with its label and its path or its pixels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from orchestrator.data.images import (
    Label,
    SourceContents,
    SourcePart,
    SplitName,
    TrainingReadOptions,
)
from orchestrator.data.sources.folders.layout import splits_by_folder
from orchestrator.data.sources.names import split_named, split_of_path
from orchestrator.data.sources.picture_index import PictureIndex
from orchestrator.data.sources.tables.image_columns import CsvColumns
from orchestrator.data.sources.tables.picture_folders import CsvPictureFinder, with_scattered
from orchestrator.data.sources.tables.pixel_columns import pixel_values
from orchestrator.data.sources.tables.records import ListCell
from orchestrator.data.sources.tables.table import Table
from orchestrator.data.values import Values, as_images
from orchestrator.errors import InputError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

_BLOCK_VALUES = 400_000


def read_csv(
    file: Path,
    data: DataSpec,
    earlier: TrainingReadOptions | None = None,
    *,
    labelled: bool = True,
    needs_labels: bool = True,
    pictures: PictureIndex | None = None,
) -> SourceContents:
    """Lists a table's images.

    Without `labelled`, as for `predict`, only the images are read. Without `needs_labels`, groups
    and splits are read too, and the labels stay empty if no column is named for them. `pictures`
    are those of the folder that the table was found in.
    """
    trained = earlier.reading if earlier else ReadOptions()
    pictures = pictures or PictureIndex.around(file, *_picture_folders(file, data, trained))
    columns = CsvColumns(file, data, trained, pictures)
    lines, cells, pixels = _read_rows(columns)
    label: list[int] = []
    group = split = None
    if labelled:
        label = columns.labels(cells) if needs_labels else columns.named_labels()
        split = columns.split(cells, label)
        group = columns.group(label, split)

    def filled(index: int | None) -> list[str]:
        if index is not None and "" in cells[index]:
            line = lines[cells[index].index("")]
            raise InputError(f"{file}:{line}: '{columns.name(index)}' is empty")
        return [""] * len(lines) if index is None else cells[index]

    reading = columns.reading(label, split, group).updated(label_file=file.name)
    label_columns = [columns.header[index] for index in label] if len(label) > 1 else None
    labels = _labels([cells[index] for index in label] or [filled(None)])
    names, notes = filled(columns.path), columns.notes
    splits: Sequence[SplitName] = ["train"] * len(lines)
    if split is not None:
        splits = columns.splits_in(split, cells[split], lines)
    elif labelled and columns.path is not None and data.split_column is None:
        splits = splits_by_folder(names, classes={each for each in labels if isinstance(each, str)})
    images: Values | list[str]
    if columns.path is None:
        images, order = as_images(pixels, data, str(file), earlier)
        names = [f"{file.name}:{line}" for line in lines]
        reading = reading.updated(pixel_order=order, column_order=data.column_order)
    else:
        images, folders = _find_pictures(
            names, splits, file, data, earlier, pictures, labelled=labelled
        )
        if not data.skip_unreadable or pictures.is_complete:
            is_test = bool(earlier) and split_named(file.stem) == "test"
            images, folders = with_scattered(images, folders, names, pictures, is_test=is_test)
        reading = reading.updated(picture_folder=os.path.relpath(folders[0], file.parent))
        if len(folders) > 1 or (earlier and not pictures.is_complete):
            shown = [f"{os.path.relpath(each)}/" for each in folders]
            where = some_of(shown) if shown[2:] else " and ".join(shown)
            notes.append(f"The pictures of {file.name} are read from {where}.")
    whole = SourcePart("train", images, labels, names, None if group is None else filled(group))
    return SourceContents(whole.divided(splits), None, notes, reading, [str(file)], label_columns)


def names_pictures(file: Path, data: DataSpec) -> bool:
    """Tells from its first rows whether the table has paths and not pixels."""
    pictures = PictureIndex.around(file, *_picture_folders(file, data, ReadOptions()))
    return CsvColumns(file, data, ReadOptions(), pictures).path is not None


def _picture_folders(
    file: Path, data: DataSpec, trained: ReadOptions
) -> tuple[Path | None, Path | None]:
    """Returns the folder that the spec states, and the one where the training pictures were."""
    stated = Path(data.picture_folder) if data.picture_folder else None
    return stated, file.parent / trained.picture_folder if trained.picture_folder else None


def _labels(columns: list[list[str]]) -> Sequence[Label]:
    if len(columns) > 1:
        return list(zip(*columns, strict=True))
    return [cell.items if isinstance(cell, ListCell) else cell for cell in columns[0]]


def _read_rows(columns: CsvColumns) -> tuple[list[int], dict[int, list[str]], Values]:
    """Returns each row's line, the values of the columns that hold text, and the pixels."""
    table, lines, blocks, block = columns.table, [], [], []
    texts = sorted(set(range(len(table.header))).difference(columns.pixels))
    cells: dict[int, list[str]] = {index: [] for index in texts}
    count = None
    for line, row in table.rows():
        lines.append(line)
        for index, values in cells.items():
            values.append(row[index])
        if columns.pixel_cell is not None:
            block.append(image := pixel_values(row[columns.pixel_cell]))
            if len(image) != (count := count or len(image)):
                raise InputError(
                    f"{table.path}:{line}: {len(image):,} pixels, but the first row has {count:,}"
                )
        elif columns.pixels:
            block.append([row[index] for index in columns.pixels])
        if block and len(block) * len(block[0]) >= _BLOCK_VALUES:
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
    pictures: PictureIndex,
    *,
    labelled: bool,
) -> tuple[list[str], list[Path]]:
    """Returns each row's file, and the folders that they were found in."""
    trained = earlier.reading if earlier else ReadOptions()
    stated, usual = _picture_folders(file, data, trained)
    is_training = not earlier or file.name == Path(trained.label_file or "").name
    own_split = split_named(file.stem) or ("test" if str(file) == data.test_path else None)
    rows = {s: [row for row, each in enumerate(splits) if each == s] for s in dict.fromkeys(splits)}

    def finder(some: list[str]) -> CsvPictureFinder:
        return CsvPictureFinder(some, file, stated, usual, pictures)

    whole = finder(paths)
    parts = {split: finder([paths[row] for row in rows[split]]) for split in rows if len(rows) > 1}
    whole.candidates = [
        folder
        for folder in whole.candidates
        if all(folder in part.candidates for part in parts.values())
    ]
    # Splits have folders of their own if they repeat each other's names, or no folder has all.
    trained_on = {paths[row] for row in rows.get("train", ())}
    held_out = [path for path, split in zip(paths, splits, strict=True) if split != "train"]
    repeats = 2 * sum(path in trained_on for path in held_out) > len(held_out)
    if len(rows) == 1 or (whole.candidates and not repeats):
        chosen = whole.choose(own_split, is_training=is_training)
        folder_split = split_named(chosen.name) or split_of_path(
            os.path.relpath(chosen, file.parent)
        )
        if not (labelled or stated) and own_split == "test" and folder_split == "train":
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


def _numbers(rows: list[list[str]], lines: list[int], table: Table) -> Values:
    """Converts a block of pixels at once or, failing that, row by row to name a wrong cell."""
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
