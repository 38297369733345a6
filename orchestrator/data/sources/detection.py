"""Tells which source reads a file or a folder."""

from fnmatch import fnmatch
from pathlib import Path

from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.packed.unpacking import is_archive
from orchestrator.data.sources.packed.webdataset import looks_like_a_shard
from orchestrator.data.sources.picture_index import walk
from orchestrator.spec.data import OwnName

_BY_SUFFIX: dict[str, OwnName] = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".jsonl", ".json"), "csv"),
    ".npz": "npz",
    ".parquet": "parquet",
}
IDX_IMAGES = "*images*idx3*"
# A dataset's README may come with a few pictures of its own.
_MOST_ILLUSTRATIONS = 10
_MOST_TARS_OPENED = 20


def kind_of_file(path: Path) -> OwnName | None:
    """Tells the source that reads a file, or returns None for a picture."""
    if is_archive(path.name):
        return "webdataset" if looks_like_a_shard(path) else "archive"
    return "idx" if "idx3-ubyte" in path.name else _BY_SUFFIX.get(path.suffix.lower())


def kind_of_folder(root: Path) -> OwnName:
    """Tells the source that reads a folder. If it has pictures, those are as a rule the data."""
    if any(root.glob(IDX_IMAGES)):
        return "idx"
    pictures, others = 0, []
    most_pictures = _MOST_ILLUSTRATIONS if (root / "README.md").exists() else 0
    for file in walk(str(root)):
        if not is_picture(file):
            others.append(Path(file))
        elif (pictures := pictures + 1) > most_pictures:
            return "folder"
    archives = [file for file in others if is_archive(file.name)]
    if any(map(looks_like_a_shard, archives[:: len(archives) // _MOST_TARS_OPENED + 1])):
        return "webdataset"
    if any(file.suffix.lower() == ".parquet" and file.stem != "metadata" for file in others):
        return "parquet"
    return "archive" if archives and not pictures else "folder"


def source_in(root: Path) -> tuple[OwnName, list[Path]]:
    """Tells which source a folder holds, with the folders or files that may be that source."""
    if (kind := kind_of_folder(root)) != "folder" or any(map(is_picture, walk(str(root)))):
        return kind, [root]
    files = list(map(Path, walk(str(root))))
    if idx := [file for file in files if fnmatch(file.name, IDX_IMAGES)]:
        # Kaggle also has each IDX file inside a folder of the same name, without its labels.
        folders = {file.parent for file in idx if not fnmatch(file.parent.name, IDX_IMAGES)}
        return "idx", sorted(folders or {file.parent for file in idx})
    arrays: dict[OwnName, tuple[str, ...]] = {"npz": (".npz",), "csv": (".csv", ".tsv", ".jsonl")}
    for kind, suffixes in arrays.items():
        if found := [file for file in files if file.suffix.lower() in suffixes]:
            return kind, found
    return "folder", [root]
