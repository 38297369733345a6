"""Reads the source that a spec names, with its test set, and tells which files it rests on."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.images import SPLITS, SourceContents, SourcePart, TrainingReadOptions
from orchestrator.data.label_kinds import with_task
from orchestrator.data.labels import find_classes, with_class_names
from orchestrator.data.pictures import file_checksum
from orchestrator.data.sources.built_in import built_in_files, read_built_in
from orchestrator.data.sources.kinds import (
    files_of,
    known_files,
    read_path,
    read_unlabelled,
    source_paths,
)
from orchestrator.errors import InputError, SpecError
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import COLUMNS, DataSpec, TaskChoice

# These describe `data.path` alone. Its `test_path` follows them only where they fit.
_OF_THE_MAIN_PATH = dict.fromkeys(("layout", "label_file", "picture_folder", *COLUMNS))


def source_files(data: DataSpec, task: TaskChoice = "auto") -> list[str]:
    """Lists the files that the data rests on. If none has changed, neither has the data."""
    known = known_files(data)
    return files_of(read_own(data, task=task)) if known is None else known


def read_source(data: DataSpec, scratch: Path, task: TaskChoice = "auto") -> SourceContents:
    """Reads a built-in dataset or the user's own data. Downloads go into `scratch`."""
    if not data.is_built_in:
        return read_own(data, task=task)
    if task not in ("auto", "multiclass"):
        raise SpecError("task", f"{data.source} has one class for each image")
    contents = read_built_in(data, built_in_files(data), scratch)
    return replace(contents, reading=ReadOptions(class_names=contents.classes))


def read_own(
    data: DataSpec, earlier: TrainingReadOptions | None = None, task: TaskChoice = "auto"
) -> SourceContents:
    """Reads the user's own data. With `earlier`, it is new data for a model that is trained."""
    path, *others = source_paths(data)
    main = _read_labelled(path, data, task, earlier)
    for other in others:
        if any(part.split == "test" for part in main.parts):
            raise SpecError("data.test_path", f"{data.path} has a test split already")
        folder = data.picture_folder or main.reading.picture_folder
        reading = main.reading.updated(picture_folder=folder)
        trained = TrainingReadOptions(
            reading, find_classes(main, str(path)), data.layout, main.task
        )
        unset = {key: None for key in _OF_THE_MAIN_PATH if getattr(data, key)}
        settings = data.model_copy(update=unset)
        test = _read_labelled(other, settings, task, trained)
        tests = [part for part in test.parts if part.split == "test"] or test.parts
        files = set(_files(tests))
        if 2 * len(files.intersection(_files(main.parts))) > len(files):
            raise SpecError("data.test_path", "its pictures are the very files that are trained on")
        main = replace(
            main,
            parts=main.parts + [replace(part, split="test") for part in tests],
            notes=list(dict.fromkeys(main.notes + test.notes)),
            files=main.files + test.files,
        )
    return main


def all_images(data: DataSpec, earlier: TrainingReadOptions) -> Iterator[SourcePart]:
    """Yields every image that the source has now, whatever has become of its layout and labels."""
    parts: list[SourcePart] = []
    if data.source == "csv":
        with suppress(InputError):  # Its split column tells which folder each row's picture is in.
            parts = read_own(data, earlier).parts
    parts = parts or [
        p for path in source_paths(data) for p in read_unlabelled(path, data, earlier)
    ]
    yield from parts
    if data.source == "csv":
        # A picture whose row was removed is most likely still beside the others.
        as_folder = data.model_copy(update={"source": "folder"})
        for folder in sorted(filter(Path.is_dir, {Path(file).parent for file in _files(parts)})):
            yield from read_unlabelled(folder, as_folder, earlier)


def source_digest(contents: SourceContents, checksum: Callable[[Any], int] = file_checksum) -> str:
    """Identifies the images as they are stored, with their labels and splits."""
    digest = hashlib.sha256()
    for part in sorted(contents.parts, key=lambda part: SPLITS.index(part.split)):
        digest.update(ascii((part.split, part.labels, part.groups)).encode())
        if isinstance(part.images, list):
            digest.update(np.array(list(map(checksum, part.images)), "<i8").data)
        else:
            for image in np.array_split(part.images, len(part.images) // 1024 + 1):
                digest.update(np.ascontiguousarray(image).view(np.uint8).data)
    return digest.hexdigest()


def _read_labelled(
    path: Path, data: DataSpec, task: TaskChoice, earlier: TrainingReadOptions | None
) -> SourceContents:
    contents = with_task(read_path(path, data, earlier), data, str(path), task, earlier)
    return with_class_names(contents, data, earlier)


def _files(parts: list[SourcePart]) -> list[str]:
    return files_of(SourceContents(parts))
