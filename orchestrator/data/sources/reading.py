"""Reads whichever source a spec names, and tells which files it rests on."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.data.images import SPLITS, SourceContents, SourcePart, TrainingReadOptions
from orchestrator.data.labels import find_classes, with_class_names
from orchestrator.data.pictures import file_checksum, is_picture
from orchestrator.data.sources.built_in import built_in_files, read_built_in
from orchestrator.data.sources.csv_reader import names_pictures, read_csv
from orchestrator.data.sources.folder import read_folder, walk
from orchestrator.data.sources.idx import find_pairs, read_pairs
from orchestrator.data.sources.npz import read_npz
from orchestrator.errors import InputError, SpecError
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import COLUMNS, DataSpec, OwnName

# These describe `data.path` alone. Its `test_path` follows them only where they fit.
_OF_THE_MAIN_PATH = dict.fromkeys(("layout", "picture_folder", *COLUMNS))


def source_files(data: DataSpec) -> list[str]:
    """Lists the files that the data rests on. If none has changed, neither has the data."""
    if data.is_built_in:
        return list(map(str, built_in_files(data)))
    paths = _paths(data)
    if data.source == "idx":
        return [str(file) for path in paths for pair in find_pairs(path) for file in pair]
    if data.source == "npz" or (data.source == "csv" and not names_pictures(paths[0], data)):
        return list(map(str, paths))
    contents = read_own(data)
    return [*contents.files, *_files(contents.parts)]


def read_source(data: DataSpec, scratch: Path) -> SourceContents:
    """Reads a built-in dataset or the user's own data. Downloads go into `scratch`."""
    if not data.is_built_in:
        return read_own(data)
    contents = read_built_in(data, built_in_files(data), scratch)
    return replace(contents, reading=ReadOptions(class_names=contents.classes))


def read_own(data: DataSpec, earlier: TrainingReadOptions | None = None) -> SourceContents:
    """Reads the user's own data. With `earlier`, it is new data for a model that is trained."""
    path, *others = _paths(data)
    main = with_class_names(_read(path, data, earlier), data, earlier)
    for other in others:
        if any(part.split == "test" for part in main.parts):
            raise SpecError("data.test_path", f"{data.path} has a test split already")
        folder = data.picture_folder or main.reading.picture_folder
        reading = main.reading.updated(picture_folder=folder)
        trained = TrainingReadOptions(reading, find_classes(main, str(path)), data.layout)
        unset = {key: None for key in _OF_THE_MAIN_PATH if getattr(data, key)}
        settings = data.model_copy(update=unset)
        test = with_class_names(_read(other, settings, trained), settings, trained)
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
    folders = _paths(data) if data.source == "folder" else []
    if not folders:
        try:
            parts = read_own(data, earlier).parts
        except InputError:
            if data.source != "csv":
                raise
            read = (read_csv(path, data, earlier, labelled=False) for path in _paths(data))
            parts = [part for contents in read for part in contents.parts]
        # A picture whose row was removed is most likely still beside the others.
        folders = sorted(filter(Path.is_dir, {Path(file).parent for file in _files(parts)}))
    yield from parts
    for folder in folders:
        files = list(filter(is_picture, walk(str(folder))))
        yield SourcePart("train", files, [], [file.removeprefix(f"{folder}/") for file in files])


def source_digest(contents: SourceContents) -> str:
    """Identifies the images as they are stored, with their labels and splits."""
    digest = hashlib.sha256()
    for part in sorted(contents.parts, key=lambda part: SPLITS.index(part.split)):
        digest.update(ascii((part.split, part.labels, part.groups)).encode())
        if isinstance(part.images, list):
            digest.update(np.array(list(map(file_checksum, part.images)), "<i8").data)
        else:
            for image in np.array_split(part.images, len(part.images) // 1024 + 1):
                digest.update(np.ascontiguousarray(image).view(np.uint8).data)
    return digest.hexdigest()


def guess_data(path: Path) -> dict[str, str]:
    """Returns the `source` and `path` with which a spec would read a file or a folder."""
    if not path.exists():
        raise InputError(f"there is no {path}")
    if not path.is_dir():
        if kind := kind_of_file(path):
            return {"source": kind, "path": str(path)}
        raise InputError(f"{path} is not a folder of pictures, or a CSV, npz or IDX file")
    return {"source": "idx" if any(path.glob("*images*idx3*")) else "folder", "path": str(path)}


def kind_of_file(path: Path) -> OwnName | None:
    """Tells the source that reads a file by its name, or returns None for a picture."""
    by_suffix: dict[str, OwnName] = {".npz": "npz", ".csv": "csv", ".tsv": "csv"}
    return "idx" if "idx3-ubyte" in path.name else by_suffix.get(path.suffix.lower())


def _files(parts: list[SourcePart]) -> list[str]:
    return [path for part in parts if isinstance(part.images, list) for path in part.images]


def _paths(data: DataSpec) -> list[Path]:
    named = {"data.path": data.path, "data.test_path": data.test_path}
    paths = {key: Path(path) for key, path in named.items() if path}
    for key, path in paths.items():
        if not path.exists():
            raise SpecError(key, f"there is no {path}")
        if data.source != "idx" and path.is_dir() != (data.source == "folder"):
            kind = "a folder" if path.is_dir() else "a file"
            raise SpecError(key, f"{path} is {kind}, which source: {data.source} cannot read")
    return list(paths.values())


def _read(path: Path, data: DataSpec, earlier: TrainingReadOptions | None) -> SourceContents:
    if data.source == "idx":
        return read_pairs(path)
    if data.source == "folder":
        return read_folder(path, data, earlier)
    return (read_csv if data.source == "csv" else read_npz)(path, data, earlier)
