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
from orchestrator.data.sources.unlabelled import without_unlabelled_splits
from orchestrator.errors import InputError, SpecError
from orchestrator.spec.data import DataSpec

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
    return without_unlabelled_splits(_read(path, data, earlier, labelled=True))


def read_unlabelled(path: Path, data: DataSpec, earlier: TrainingReadOptions) -> list[SourcePart]:
    """Lists every image at a path, whatever its layout and labels are."""
    return _read(path, data, earlier, labelled=False).parts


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


def _read(
    path: Path, data: DataSpec, earlier: TrainingReadOptions | None, *, labelled: bool
) -> SourceContents:
    def read_inside(root: Path, found: list[Path], inside: DataSpec) -> SourceContents:
        """Reads what was `found` in a folder: the folder itself, or a file for each split."""
        files = choose_files(root, found, inside)
        if labelled and found != [root]:
            return read_split_files(files, found, inside, earlier)
        first, *others = (
            _read(each, inside, earlier, labelled=labelled) for each in files.values()
        )
        return replace(first, parts=[part for each in (first, *others) for part in each.parts])

    if data.source == "archive":
        archive = UnpackedArchive.of(path)
        with archive.in_errors():
            kind, found = source_in(archive.folder)
            return archive.renamed(read_inside(archive.folder, found, archive.settings(data, kind)))
    if data.source == "folder":
        kind, found = source_in(path)
        if kind in ("csv", "npz"):  # It has tables of pixels or arrays in place of pictures.
            contents = read_inside(path, found, data.model_copy(update={"source": kind}))
            return replace(contents, files=[*contents.files, *map(str, found)])
        return read_folder(path, data, earlier) if labelled else _unlabelled_folder(path)
    if data.source == "idx":
        return read_pairs(path) if labelled else _unlabelled_idx(path)
    return _READERS[data.source](path, data, earlier, labelled=labelled)


def _unlabelled_folder(path: Path) -> SourceContents:
    files = list(filter(is_picture, walk(str(path))))
    names = [file.removeprefix(f"{path}/") for file in files]
    return SourceContents([SourcePart("test", files, [], names)])


def _unlabelled_idx(path: Path) -> SourceContents:
    files = [images for images, _ in find_pairs(path)] if path.is_dir() else [path]
    arrays = {file: read_idx(file, 3)[..., None] for file in files}
    return SourceContents(
        [SourcePart("test", each, [], numbered(file, len(each))) for file, each in arrays.items()]
    )
