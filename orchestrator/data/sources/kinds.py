"""Tells the kinds of source apart, and calls the reader of each."""

from pathlib import Path

from orchestrator.data.images import SourceContents, SourcePart, TrainingReadOptions, numbered
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.built_in import built_in_files
from orchestrator.data.sources.csv_reader import names_pictures, read_csv
from orchestrator.data.sources.folder import read_folder, walk
from orchestrator.data.sources.idx import find_pairs, read_idx, read_pairs
from orchestrator.data.sources.npz import read_npz
from orchestrator.errors import InputError, SpecError
from orchestrator.spec.data import DataSpec, OwnName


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
    by_suffix: dict[str, OwnName] = dict.fromkeys(
        (".csv", ".tsv", ".txt", ".jsonl", ".json"), "csv"
    )
    by_suffix[".npz"] = "npz"
    return "idx" if "idx3-ubyte" in path.name else by_suffix.get(path.suffix.lower())


def source_paths(data: DataSpec) -> list[Path]:
    """Returns `path` and any `test_path`, and refuses one that its source cannot read."""
    named = {"data.path": data.path, "data.test_path": data.test_path}
    paths = {key: Path(path) for key, path in named.items() if path}
    for key, path in paths.items():
        if not path.exists():
            raise SpecError(key, f"there is no {path}")
        if data.source != "idx" and path.is_dir() != (data.source == "folder"):
            kind = "a folder" if path.is_dir() else "a file"
            raise SpecError(key, f"{path} is {kind}, which source: {data.source} cannot read")
    return list(paths.values())


def read_path(path: Path, data: DataSpec, earlier: TrainingReadOptions | None) -> SourceContents:
    """Lists the images at one path, with their labels as they are spelt there."""
    if data.source == "idx":
        return read_pairs(path)
    if data.source == "folder":
        return read_folder(path, data, earlier)
    return (read_csv if data.source == "csv" else read_npz)(path, data, earlier)


def files_of(contents: SourceContents) -> list[str]:
    """Lists the tables and the picture files that were read."""
    parts = (part.images for part in contents.parts if isinstance(part.images, list))
    return [*contents.files, *(path for each in parts for path in each if isinstance(path, str))]


def known_files(data: DataSpec) -> list[str] | None:
    """Lists the files that the data rests on, or returns None if only reading it would tell."""
    if data.is_built_in:
        return list(map(str, built_in_files(data)))
    paths = source_paths(data)
    if data.source == "idx":
        return [str(file) for path in paths for pair in find_pairs(path) for file in pair]
    if data.source == "npz" or (data.source == "csv" and not names_pictures(paths[0], data)):
        return list(map(str, paths))
    return None


def read_unlabelled(path: Path, data: DataSpec, earlier: TrainingReadOptions) -> list[SourcePart]:
    """Lists every image at a path, whatever its layout and labels are."""
    if data.source == "folder":
        files = list(filter(is_picture, walk(str(path))))
        return [SourcePart("test", files, [], [file.removeprefix(f"{path}/") for file in files])]
    if data.source == "idx":
        idx = [images for images, _ in find_pairs(path)] if path.is_dir() else [path]
        arrays = {file: read_idx(file, 3)[..., None] for file in idx}
        return [SourcePart("test", each, [], numbered(f, len(each))) for f, each in arrays.items()]
    return (read_csv if data.source == "csv" else read_npz)(
        path, data, earlier, labelled=False
    ).parts
