"""Calls the reader of each kind of source."""

from dataclasses import replace
from pathlib import Path

from orchestrator.data.images import SourceContents, SourcePart, TrainingReadOptions, numbered
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.built_in import built_in_files
from orchestrator.data.sources.detection import kind_of_file, kind_of_folder, source_in
from orchestrator.data.sources.folders.reader import read_folder
from orchestrator.data.sources.idx import find_pairs, read_idx, read_pairs
from orchestrator.data.sources.npz import read_npz
from orchestrator.data.sources.packed.archive import UnpackedArchive, archive_files
from orchestrator.data.sources.packed.parquet import parquet_files, read_parquet
from orchestrator.data.sources.packed.webdataset import read_webdataset, webdataset_files
from orchestrator.data.sources.picture_index import walk
from orchestrator.data.sources.split_files import choose_files, read_split_files
from orchestrator.data.sources.tables.reader import names_pictures, read_csv
from orchestrator.errors import InputError, SpecError
from orchestrator.spec.data import DataSpec, OwnName

# These can also list a source's images without their labels.
_READERS = {
    "csv": read_csv,
    "npz": read_npz,
    "parquet": read_parquet,
    "webdataset": read_webdataset,
}


def guess_data(path: Path) -> dict[str, str]:
    """Returns the `source` and `path` with which a spec would read a file or a folder."""
    if not path.exists():
        raise InputError(f"there is no {path}")
    if kind := kind_of_folder(path) if path.is_dir() else kind_of_file(path):
        return {"source": kind, "path": str(path)}
    raise InputError(
        f"{path} is not a folder of pictures, a table, an archive, or a Parquet, npz or IDX file"
    )


def source_paths(data: DataSpec) -> list[Path]:
    """Returns `path` and any `test_path`, and refuses one that its source cannot read."""
    named = {"data.path": data.path, "data.test_path": data.test_path}
    paths = {key: Path(path) for key, path in named.items() if path}
    for key, path in paths.items():
        if not path.exists():
            raise SpecError(key, f"there is no {path}")
        if data.source in ("folder", "csv", "npz") and path.is_dir() != (data.source == "folder"):
            kind = "a folder" if path.is_dir() else "a file"
            raise SpecError(key, f"{path} is {kind}, which source: {data.source} cannot read")
    return list(paths.values())


def read_path(path: Path, data: DataSpec, earlier: TrainingReadOptions | None) -> SourceContents:
    """Lists the images at one path, with their labels as they are spelt there."""
    if data.source == "idx":
        return read_pairs(path)
    if data.source == "folder":
        kind, found = _inside(path)
        if not found:
            return read_folder(path, data, earlier)
        inside = data.model_copy(update={"source": kind})
        contents = read_split_files(choose_files(path, found, inside), found, inside, earlier)
        return replace(contents, files=[*contents.files, *map(str, found)])
    if data.source == "archive":
        return _read_archive(path, data, earlier)
    return _READERS[data.source](path, data, earlier)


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
    if data.source == "archive":
        return [str(file) for path in paths for file in archive_files(path)]
    if data.source == "webdataset":
        return [file for path in paths for file in webdataset_files(path, data)]
    if data.source == "parquet":
        found = [parquet_files(path, data) for path in paths]
        return None if None in found else [file for each in found for file in each or ()]
    if data.source == "npz" or (data.source == "csv" and not names_pictures(paths[0], data)):
        return list(map(str, paths))
    return None


def read_unlabelled(path: Path, data: DataSpec, earlier: TrainingReadOptions) -> list[SourcePart]:
    """Lists every image at a path, whatever its layout and labels are."""
    if data.source == "folder":
        kind, found = _inside(path)
        if found:
            inside = data.model_copy(update={"source": kind})
            chosen = choose_files(path, found, inside).values()
            return [part for each in chosen for part in read_unlabelled(each, inside, earlier)]
        files = list(filter(is_picture, walk(str(path))))
        return [SourcePart("test", files, [], [file.removeprefix(f"{path}/") for file in files])]
    if data.source == "idx":
        idx = [images for images, _ in find_pairs(path)] if path.is_dir() else [path]
        arrays = {file: read_idx(file, 3)[..., None] for file in idx}
        return [SourcePart("test", each, [], numbered(f, len(each))) for f, each in arrays.items()]
    if data.source == "archive":
        return _read_unlabelled_archive(path, data, earlier)
    return _READERS[data.source](path, data, earlier, labelled=False).parts


def _inside(folder: Path) -> tuple[OwnName, list[Path]]:
    """Returns the tables of pixels or the npz files that a folder has in place of pictures."""
    kind, found = source_in(folder)
    return kind, found if kind in ("csv", "npz") else []


def _read_archive(
    path: Path, data: DataSpec, earlier: TrainingReadOptions | None
) -> SourceContents:
    archive = UnpackedArchive.of(path)
    with archive.in_errors():
        kind, found = source_in(archive.folder)
        inside = archive.settings(data, kind)
        if found == [archive.folder]:
            return archive.renamed(read_path(archive.folder, inside, earlier))
        files = choose_files(archive.folder, found, inside)
        return archive.renamed(read_split_files(files, found, inside, earlier))


def _read_unlabelled_archive(
    path: Path, data: DataSpec, earlier: TrainingReadOptions
) -> list[SourcePart]:
    archive = UnpackedArchive.of(path)
    with archive.in_errors():
        kind, found = source_in(archive.folder)
        inside = archive.settings(data, kind)
        files = choose_files(archive.folder, found, inside).values()
        parts = [part for each in files for part in read_unlabelled(each, inside, earlier)]
    return archive.renamed(SourceContents(parts)).parts
