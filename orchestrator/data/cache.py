"""Each dataset is decoded once, into an entry that all runs and trials on a machine share."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.data.cache_folder import (
    ONNX_MODELS,
    SCRATCH,
    UNPACKED,
    cache_root,
    empty,
    entries,
    entry_key,
    filling,
    unpacked_source,
)
from orchestrator.data.decoding import OnProgress, quietly
from orchestrator.data.entry import (
    INDEX_FILE,
    SHARDS_FILE,
    CacheEntryIndex,
    entry_files,
    link_shards,
    missing_shards,
    read_entry,
)
from orchestrator.data.entry_writer import may_be_compact, write_entry
from orchestrator.data.images import DecodedData
from orchestrator.data.local_copy import local_copy, remote_folders, remote_stamps
from orchestrator.data.shard_decoding import Cluster
from orchestrator.data.shards import FETCHED_FILE, SHARD_SUFFIX, ShardedImages
from orchestrator.data.sources.reading import read_source, source_files
from orchestrator.errors import InputError
from orchestrator.spec.data import DataSpec, TaskChoice
from orchestrator.storage.files import read_record, write_copy
from orchestrator.storage.locations import Location
from orchestrator.storage.locks import locked

USUAL_SIDE = 224
FEATURES = "features"
"""Entries whose names begin so hold the outputs of frozen layers, in files that are named after
the number of images in them."""
_LAYOUT = 6
# These are applied after decoding.
_LATER = {
    "validation",
    "test_share",
    "split_seed",
    "folds",
    "fold",
    "limit",
    "leave_out",
    "test",
    "scaling",
    "augment",
    "test_augment",
}


@dataclass(frozen=True)
class CacheEntryInfo:
    """Describes one entry of the cache, as the `cache` command lists it."""

    path: Path
    source: str
    images: int
    size: int


def load_decoded(
    data: DataSpec,
    largest_side: int = USUAL_SIDE,
    on_progress: OnProgress = quietly,
    task: TaskChoice = "auto",
    cluster: Cluster | None = None,
) -> DecodedData:
    """Returns the spec's data from the cache, and decodes it first if it is not there.

    `largest_side` bounds a size that the spec leaves open. A `cluster` decodes a compact entry on
    its nodes, which read pictures on S3 themselves, and keeps the shards on its storage.
    """
    largest_side = USUAL_SIDE if data.size or data.is_built_in else largest_side
    identity = _LAYOUT, largest_side, task, data.model_dump(exclude=_LATER), _stamps(data, task)

    def leaves_pictures(count: int) -> bool:
        return bool(cluster) and may_be_compact(count, data, largest_side)

    def fill(entry: Path) -> None:
        with local_copy(data, entry, leaves_pictures) as local:
            contents = read_source(local, entry / SCRATCH, task)
            downloads = {entry / SCRATCH / key: each for key, each in remote_folders(data).items()}
            nodes = cluster and replace(cluster, downloads=downloads)
            write_entry(entry, contents, data, largest_side, on_progress, nodes)

    key = entry_key(data.source, identity)
    # The storage outlives the head, and may have the entry from an earlier one.
    return (cluster and load_entry(key, cluster.storage)) or cached(key, fill)


def load_entry(
    key: str, published: Location | None = None, *, with_shards: bool = False
) -> DecodedData | None:
    """Finds an entry by its key, in this machine's cache or else where it was published.

    Shards stay where they were published, and are read from there, unless `with_shards` is set.
    """

    def fill(entry: Path) -> None:
        assert published
        source = published / key
        if with_shards:
            for shard in source.glob(f"*{SHARD_SUFFIX}"):
                write_copy(shard, entry / shard.name)
        elif (source / SHARDS_FILE).exists():
            link_shards(entry, source)
        _copy_entry(source, entry)

    if decoded := read_entry(cache_root() / key):
        return decoded
    # The cluster's storage may be gone or damaged, and the source still here.
    with suppress(OSError, InputError):
        if published and (published / key / INDEX_FILE).exists():
            return cached(key, fill)
    return None


def publish(entry: Path, target: Location) -> None:
    """Copies an entry to shared storage, for machines that cannot reach the source."""
    home, decoded = target / entry.name, read_entry(entry)
    is_published = (home / INDEX_FILE).exists()
    if decoded and isinstance(images := decoded.pool.images, ShardedImages):
        for name in missing_shards(images, home):
            write_copy(images.home / name, home / name)
        # After shards were lost and made anew, the table that is there may name other ones.
        index = (entry / INDEX_FILE).read_bytes()
        is_published = is_published and (home / INDEX_FILE).read_bytes() == index
    if not is_published:
        _copy_entry(entry, home)


def list_cache() -> list[CacheEntryInfo]:
    """Lists the entries that take up disk space."""
    found = []
    for entry in entries():
        size = sum(_bytes_on_disk(file) for file in entry.rglob("*") if file.is_file())
        index = None
        with suppress(InputError):
            index = read_record(entry / INDEX_FILE, CacheEntryIndex)
        source, images = (index.source, index.count) if index else ("incomplete", 0)
        if entry.name.startswith(f"{FEATURES}-"):
            counts = (file.name.partition("-")[0] for file in entry.glob("*-*.safetensors"))
            source, images = "frozen features", sum(map(int, filter(str.isdecimal, counts)))
        if entry.name.startswith(f"{ONNX_MODELS}-"):
            source = "models for predict and serve"
        if origin := unpacked_source(entry):
            source = f"{origin} (unpacked)"
        if size:
            found.append(CacheEntryInfo(entry, source, images, size))
    return found


def clear_cache() -> None:
    """Empties every entry but those that are in use, and touches no other file."""
    is_decoding = False
    for entry in sorted(entries(), key=lambda each: each.name.startswith(UNPACKED)):
        is_unpacked = entry.name.startswith(UNPACKED)
        if is_unpacked and is_decoding:
            return  # The pictures that another process is decoding may lie in any of these.
        try:
            with locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
                empty(entry, INDEX_FILE)
        except BlockingIOError:
            is_decoding |= not is_unpacked


def _bytes_on_disk(file: Path) -> int:
    """The file of fetched images has holes, which take no room."""
    return file.stat().st_blocks * 512 if file.name == FETCHED_FILE else file.stat().st_size


def _copy_entry(source: Location, target: Location) -> None:
    for name in entry_files(source):
        write_copy(source / name, target / name)


def cached(key: str, fill: Callable[[Path], None]) -> DecodedData:
    """Returns the entry of this key. If it is missing or damaged, `fill` writes it first."""
    entry = cache_root() / key
    if decoded := read_entry(entry):
        return decoded
    with filling(entry):
        if not read_entry(entry):
            empty(entry, INDEX_FILE)
            try:
                fill(entry)
            except InputError:
                empty(entry, INDEX_FILE)  # Refused data may have been decoded whole.
                raise
        if decoded := read_entry(entry):
            return decoded
        raise OSError("what was written cannot be read back")


def _stamps(data: DataSpec, task: TaskChoice) -> object:
    if on_s3 := remote_stamps(data):
        return on_s3
    if data.is_built_in and not data.path:
        return []  # MNIST is the same in every copy of the package, and each job may bring one.
    stamps = []
    try:
        for file in source_files(data, task):
            with suppress(FileNotFoundError, NotADirectoryError):  # Decoding will name it.
                stamps.append((file, (stat := os.stat(file)).st_size, stat.st_ctime_ns))  # noqa: PTH116
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return stamps
