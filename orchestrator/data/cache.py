"""Each dataset is decoded once, into an entry that all runs and trials on a machine share."""

import fcntl
import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import platformdirs

from orchestrator.data.decoding import OnProgress, quietly
from orchestrator.data.entry import (
    INDEX_FILE,
    CacheEntryIndex,
    entry_files,
    read_entry,
    write_entry,
)
from orchestrator.data.images import DecodedData
from orchestrator.data.sources.folder import is_our_folder
from orchestrator.data.sources.reading import read_source, source_files
from orchestrator.errors import InputError, SpecError, WriteError
from orchestrator.spec.data import DATA_PATHS, DataSpec, TaskChoice
from orchestrator.storage.files import read_record, write_copy
from orchestrator.storage.locations import Location, RemotePath, copy, locate, stamp
from orchestrator.storage.locks import LOCK_FILE, locked

CACHE_VARIABLE = "ORCHESTRATOR_CACHE"
USUAL_SIDE = 224
FEATURES = "features"
"""Entries whose names begin so hold the outputs of frozen layers, in files that are named after
the number of images in them."""
_LAYOUT = 6
_ENTRY_NAME = re.compile(r"\w+-[0-9a-f]{16}")
# These are applied after decoding.
_LATER = {
    "validation",
    "test_share",
    "split_seed",
    "limit",
    "test",
    "scaling",
    "augment",
    "test_augment",
}
_DOWNLOADS_AT_ONCE = 16
_SCRATCH = "scratch"


@dataclass(frozen=True)
class CacheEntryInfo:
    """Describes one entry of the cache, as the `cache` command lists it."""

    path: Path
    source: str
    images: int
    size: int


def cache_root() -> Path:
    """Returns the folder that holds the cache's entries."""
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("orchestrator")


def load_decoded(
    data: DataSpec,
    largest_side: int = USUAL_SIDE,
    on_progress: OnProgress = quietly,
    task: TaskChoice = "auto",
) -> DecodedData:
    """Returns the spec's data from the cache, and decodes it first if it is not there.

    `largest_side` bounds a size that the spec leaves open.
    """
    largest_side = USUAL_SIDE if data.size or data.is_built_in else largest_side
    identity = _LAYOUT, largest_side, task, data.model_dump(exclude=_LATER), _stamps(data, task)

    def fill(entry: Path) -> None:
        with local_copy(data, entry) as local:
            contents = read_source(local, entry / _SCRATCH, task)
            write_entry(entry, contents, data, largest_side, on_progress)

    return cached(entry_key(data.source, identity), fill)


def entry_key(source: str, identity: object) -> str:
    """Names the entry whose content follows from `identity`."""
    return f"{source}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}"


def load_entry(key: str, published: Location | None = None) -> DecodedData | None:
    """Finds an entry by its key, in this machine's cache or else where it was published."""

    def fill(entry: Path) -> None:
        if published:
            _copy_entry(published / key, entry)

    if decoded := read_entry(cache_root() / key):
        return decoded
    # The cluster's storage may be gone or damaged, and the source still here.
    with suppress(OSError, InputError):
        if published and (published / key / INDEX_FILE).exists():
            return cached(key, fill)
    return None


def publish(entry: Path, target: Location) -> None:
    """Copies an entry to shared storage, for machines that cannot reach the source."""
    if not (target / entry.name / INDEX_FILE).exists():
        _copy_entry(entry, target / entry.name)


def list_cache() -> list[CacheEntryInfo]:
    """Lists the entries that take up disk space."""
    found = []
    for entry in _entries():
        size = sum(file.stat().st_size for file in entry.rglob("*") if file.is_file())
        index = None
        with suppress(InputError):
            index = read_record(entry / INDEX_FILE, CacheEntryIndex)
        source, images = (index.source, index.count) if index else ("incomplete", 0)
        if entry.name.startswith(f"{FEATURES}-"):
            counts = (file.name.partition("-")[0] for file in entry.glob("*-*.safetensors"))
            source, images = "frozen features", sum(map(int, filter(str.isdecimal, counts)))
        if size:
            found.append(CacheEntryInfo(entry, source, images, size))
    return found


def clear_cache() -> None:
    """Empties every entry but one that is being filled, and touches no other file."""
    for entry in _entries():
        with suppress(BlockingIOError), locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _empty(entry)


def _entries() -> list[Path]:
    return sorted(each for each in cache_root().glob("*/") if _ENTRY_NAME.fullmatch(each.name))


def _copy_entry(source: Location, target: Location) -> None:
    for name in entry_files(source):
        write_copy(source / name, target / name)


def cached(key: str, fill: Callable[[Path], None]) -> DecodedData:
    """Returns the entry of this key. If it is missing or damaged, `fill` writes it first."""
    entry = cache_root() / key
    if decoded := read_entry(entry):
        return decoded
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with locked(entry):
            if not read_entry(entry):
                _empty(entry)
                try:
                    fill(entry)
                except InputError:
                    _empty(entry)  # Refused data may have been decoded whole.
                    raise
            if decoded := read_entry(entry):
                return decoded
            raise OSError("what was written cannot be read back")
    except (OSError, WriteError) as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        file, reason = getattr(cause, "filename", None), getattr(cause, "strerror", None) or cause
        if file and not str(file).startswith(str(cache_root().parent)):
            raise InputError(f"cannot read {file}: {reason}") from None
        raise InputError(
            f"cannot use {entry}: {reason}. {CACHE_VARIABLE} moves the cache"
        ) from None


def _empty(entry: Path) -> None:
    """The lock stays, as others may be waiting for it. The index goes first."""
    for each in sorted(entry.iterdir(), key=lambda each: each.name != INDEX_FILE):
        if each.is_dir():
            shutil.rmtree(each)
        elif each.name != LOCK_FILE:
            each.unlink()


@contextmanager
def local_copy(data: DataSpec, entry: Path) -> Iterator[DataSpec]:
    """Gives the spec with local paths. What lies on S3 is kept in the entry during the block."""
    (scratch := entry / _SCRATCH).mkdir()
    try:
        yield _downloaded(data, scratch)
    finally:
        shutil.rmtree(scratch)


def _stamps(data: DataSpec, task: TaskChoice) -> object:
    if (remotes := _remote_folders(data)) and data.source == "npz":
        return [stamp(locate(getattr(data, key))) for key in remotes]
    if remotes:
        return [_stamps_outside_runs(folder) for folder in remotes.values()]
    stamps = []
    try:
        for file in source_files(data, task):
            with suppress(FileNotFoundError, NotADirectoryError):  # Decoding will name it.
                stamps.append((file, (stat := os.stat(file)).st_size, stat.st_ctime_ns))  # noqa: PTH116
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return stamps


def _stamps_outside_runs(folder: RemotePath) -> list[tuple[PurePosixPath, str]]:
    """Runs may be stored beside the data, and are no part of it."""
    stamps = folder.stamps()
    listings = defaultdict(set)
    for name in stamps:
        listings[name.parent].add(name.name)
    ours = {parent for parent, names in listings.items() if is_our_folder(names)}
    return sorted((name, stamp) for name, stamp in stamps.items() if ours.isdisjoint(name.parents))


def _remote_folders(data: DataSpec) -> dict[str, RemotePath]:
    """A CSV's pictures lie beside it, so a file on S3 stands for its whole folder."""
    places = {key: locate(path) for key in DATA_PATHS if (path := getattr(data, key))}
    remotes = {key: place for key, place in places.items() if isinstance(place, RemotePath)}
    if remotes and len(remotes) < len(places):
        raise SpecError("data.path", "the data's paths must all be local, or all on S3")
    return {key: place if place.is_dir() else place.parent for key, place in remotes.items()}


def _downloaded(data: DataSpec, scratch: Path) -> DataSpec:
    """Fetches what lies on S3, and returns the spec with the local paths."""
    local = {}
    for key, folder in _remote_folders(data).items():
        place, home = locate(getattr(data, key)), scratch / key
        is_file = place != folder
        if is_file and not place.exists():
            raise SpecError(f"data.{key}", f"there is no {place}")
        names = [place.name] if is_file and data.source == "npz" else None
        # A store's keys may be any text, and these become local paths.
        names = names or [str(n) for n, _ in _stamps_outside_runs(folder) if ".." not in n.parts]
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(copy, [folder / name for name in names], [home / name for name in names]))
        local[key] = str(home / place.name if is_file else home)
    return data.model_copy(update=local)
