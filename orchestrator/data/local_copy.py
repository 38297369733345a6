"""Makes a local copy of a source that lies on S3, as the readers take only local paths."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from orchestrator.data.cache_folder import SCRATCH
from orchestrator.data.pictures import is_picture
from orchestrator.data.placeholders import DOWNLOADS_AT_ONCE, placeholders
from orchestrator.data.sources.picture_index import is_our_folder
from orchestrator.errors import SpecError
from orchestrator.spec.data import DATA_PATHS, DataSpec
from orchestrator.storage.locations import RemotePath, copy, locate, stamp

# A file of these sources holds its own pictures, so its neighbours on S3 are not needed.
_SELF_CONTAINED = ("npz", "parquet", "webdataset", "archive")
_OF_PICTURE_FILES = ("folder", "csv")


@contextmanager
def local_copy(
    data: DataSpec, entry: Path, leaves_pictures: Callable[[int], bool] = lambda count: False
) -> Iterator[DataSpec]:
    """Gives the spec with local paths. What lies on S3 is kept in the entry during the block.

    `leaves_pictures` is given the number of picture files, and says whether placeholders will do.
    """
    (scratch := entry / SCRATCH).mkdir()
    try:
        local, files = _plan_copy(data, scratch)
        pictures = {file: original for file, original in files.items() if is_picture(file.name)}
        are_left = data.source in _OF_PICTURE_FILES and leaves_pictures(len(pictures))
        left = pictures if are_left else {}
        wanted = [file for file in files if file not in left]
        with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(copy, [files[file] for file in wanted], wanted))
        with placeholders(left):
            yield local
    finally:
        shutil.rmtree(scratch)


def remote_folders(data: DataSpec) -> dict[str, RemotePath]:
    """A CSV's pictures lie beside it, so a file on S3 stands for its whole folder."""
    places = {key: locate(path) for key in DATA_PATHS if (path := getattr(data, key))}
    remotes = {key: place for key, place in places.items() if isinstance(place, RemotePath)}
    if remotes and len(remotes) < len(places):
        raise SpecError("data.path", "the data's paths must all be local, or all on S3")
    return {key: place if place.is_dir() else place.parent for key, place in remotes.items()}


def remote_stamps(data: DataSpec) -> list[object]:
    """Returns values that change whenever the data on S3 does. For local data there are none."""
    places = ((locate(getattr(data, key)), folder) for key, folder in remote_folders(data).items())
    is_alone = data.source in _SELF_CONTAINED
    return [
        stamp(place) if is_alone and place != folder else _stamps_outside_runs(folder)
        for place, folder in places
    ]


def _stamps_outside_runs(folder: RemotePath) -> list[tuple[PurePosixPath, str]]:
    """Runs may be stored beside the data, and are no part of it."""
    stamps = folder.stamps()
    listings = defaultdict(set)
    for name in stamps:
        listings[name.parent].add(name.name)
    ours = {parent for parent, names in listings.items() if is_our_folder(names)}
    return sorted((name, stamp) for name, stamp in stamps.items() if ours.isdisjoint(name.parents))


def _plan_copy(data: DataSpec, scratch: Path) -> tuple[DataSpec, dict[Path, RemotePath]]:
    """Returns the spec with the local paths, and where on S3 each local file comes from."""
    local, files = {}, dict[Path, RemotePath]()
    for key, folder in remote_folders(data).items():
        place, home = locate(getattr(data, key)), scratch / key
        is_file = place != folder
        if is_file and not place.exists():
            raise SpecError(f"data.{key}", f"there is no {place}")
        names = [place.name] if is_file and data.source in _SELF_CONTAINED else None
        # A store's keys may be any text, and these become local paths.
        names = names or [str(n) for n, _ in _stamps_outside_runs(folder) if ".." not in n.parts]
        files |= {home / name: folder / name for name in names}
        local[key] = str(home / place.name if is_file else home)
    return data.model_copy(update=local), files
