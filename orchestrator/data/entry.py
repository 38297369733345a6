"""Defines the files of a cache entry, and reads them.

A raw entry has one file of pixels, which is mapped into memory. A compact entry has a table of
compressed images, whose shards lie beside it or on a cluster's shared storage.
"""

import hashlib
import math
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.decoding import map_pixels
from orchestrator.data.duplicates import Identities, fingerprints, identify
from orchestrator.data.images import SPLITS, DecodedData, Indices, LabelledImages, Labels, Pixels
from orchestrator.data.labels import label_ids
from orchestrator.data.shards import ShardedImages
from orchestrator.errors import InputError, SpecError
from orchestrator.runs.records.base import Record, format_shape
from orchestrator.runs.records.data import Audit, ReadOptions
from orchestrator.spec.data import TaskName
from orchestrator.spec.model import Shape
from orchestrator.storage.files import atomic_write, read_record, write_record, write_text
from orchestrator.storage.locations import Location, files_under, locate

PIXELS_FILE, SHARDS_FILE, INDEX_FILE = "pixels", "shards.npy", "index.json"
IDENTITIES_FILE, ASPECTS_FILE = "identities.npy", "aspects.npy"
_COLUMNS_FILE, _NAMES_FILE, _LABELS_FILE = "columns.npy", "names", "labels.npy"
_SHARD_HOME_FILE = "shard-folder"
_BLOCK_BYTES = 1 << 24
# Photos shrink to about a tenth.
_BEST_COMPRESSION = 10

Columns = tuple[Labels, Indices, Indices]
"""Each image's label, split and group."""


class CacheEntryIndex(Record):
    """Describes an entry. The fields that have a default are missing from earlier releases'."""

    source: str
    classes: list[str]
    shape: Shape
    count: int
    digest: str
    audit: Audit | None
    reading: ReadOptions | None = None
    source_digest: str | None = None
    checksum: int | None = None
    task: TaskName = "multiclass"


def entry_files(folder: Location) -> list[str]:
    """Names the files that an entry has, apart from its shards.

    The index comes last, so a copy that is made in this order is whole once it has its index.
    """
    names = PIXELS_FILE, _COLUMNS_FILE, _NAMES_FILE, IDENTITIES_FILE, ASPECTS_FILE, _LABELS_FILE
    return [name for name in (*names, SHARDS_FILE, INDEX_FILE) if (folder / name).exists()]


def read_entry(folder: Path) -> DecodedData | None:
    """Opens an entry, or returns None if it is missing or damaged."""
    try:
        if (index := read_record(folder / INDEX_FILE, CacheEntryIndex)) is None:
            return None
        pixels = _open_images(folder, index)
        labels, splits, groups = np.load(folder / _COLUMNS_FILE)
        labels = labels if index.task == "multiclass" else np.load(folder / _LABELS_FILE)
        columns = labels, splits, groups
        aspects = np.load(file) if (file := folder / ASPECTS_FILE).exists() else None
        if index.checksum is None and isinstance(pixels, np.ndarray):
            digest = data_digest(
                pixels, columns, index.classes, index.shape, is_own_data=bool(index.audit)
            )
            is_intact = index.digest == digest
        else:
            is_intact = index.checksum == _checksum(folder)
    except (InputError, FileNotFoundError, ValueError, EOFError):
        return None
    if not is_intact or (isinstance(pixels, ShardedImages) and missing_shards(pixels, pixels.home)):
        return None
    facts = index.digest, index.audit, folder, index.reading, index.source_digest, index.task
    return DecodedData(
        index.classes, LabelledImages(pixels, labels, aspects), splits, groups, *facts
    )


def missing_shards(images: ShardedImages, home: Location) -> set[str]:
    """Names the shards that a folder lacks. Their content is checked as each image is read."""
    names = set(images.shard_names())
    with suppress(OSError):
        return names.difference(files_under(home))
    return names


def link_shards(folder: Path, home: Location) -> None:
    """Notes in an entry that its shards lie on shared storage."""
    write_text(folder / _SHARD_HOME_FILE, str(home.absolute() if isinstance(home, Path) else home))


def read_identities(decoded: DecodedData) -> Identities:
    """Returns the hash and the signature of each image in an entry."""
    file = decoded.folder / IDENTITIES_FILE
    return np.load(file) if file.exists() else identify(np.asarray(decoded.pool.images))


def read_fingerprints(decoded: DecodedData) -> NDArray[np.uint64]:
    """Returns a number for each image, which is the same only where the served pixels are."""
    file, images = decoded.folder / IDENTITIES_FILE, decoded.pool.images
    found = np.load(file)["fingerprint"] if file.exists() else fingerprints(np.asarray(images))
    # Compression changes the pixels, so what was computed from the raw ones does not apply.
    return found ^ images.table["checksum"] if isinstance(images, ShardedImages) else found


def finish_entry(
    folder: Path, index: CacheEntryIndex, columns: Columns, names: Sequence[str]
) -> None:
    """Writes all that follows the pixels."""
    labels, splits, groups = columns
    save_array(folder / _COLUMNS_FILE, np.stack([label_ids(labels), splits, groups]))
    if index.task != "multiclass":
        save_array(folder / _LABELS_FILE, labels)
    write_text(folder / _NAMES_FILE, "\0".join(names))
    write_record(folder / INDEX_FILE, index.model_copy(update={"checksum": _checksum(folder)}))


def require_room(folder: Path, count: int, shape: Shape, *, is_compact: bool = False) -> None:
    """Refuses images that would not fit on the cache's disk once they are decoded."""
    needed = count * math.prod(shape) // (_BEST_COMPRESSION if is_compact else 1)
    if needed > (free := shutil.disk_usage(folder).free):
        hint = "" if is_compact else ". data.cache: compact takes less"
        raise SpecError(
            "data.size",
            f"{count:,} images of {format_shape(shape)} take {needed / 1e6:,.0f} MB, and the cache "
            f"in {folder.parent} has {free / 1e6:,.0f} MB free{hint}",
        )


def save_array(file: Path, array: NDArray[Any]) -> None:
    """Writes one of an entry's arrays."""
    with atomic_write(file) as draft, draft.open("wb") as opened:
        np.save(opened, array)


def data_digest(
    pixels: Pixels, columns: Columns, classes: list[str], shape: Shape, *, is_own_data: bool
) -> str:
    """Hashes the decoded data. Runs record this, so its order is part of their format."""
    labels, splits, groups = columns
    digest, step = hashlib.sha256(), max(1, _BLOCK_BYTES // pixels[0].size)
    for rows in (np.flatnonzero(splits == split) for split in range(len(SPLITS))):
        for start in range(0, len(rows), step):
            digest.update(pixels[rows[start : start + step]].data)
        digest.update(labels[rows].data)
    if is_own_data:
        digest.update(repr((classes, shape)).encode() + groups.tobytes())
    return digest.hexdigest()


def _open_images(folder: Path, index: CacheEntryIndex) -> Pixels | ShardedImages:
    if not (folder / SHARDS_FILE).exists():
        return map_pixels(folder / PIXELS_FILE, index.count, index.shape)
    link = folder / _SHARD_HOME_FILE
    home = locate(link.read_text("utf-8")) if link.exists() else folder
    return ShardedImages(np.load(folder / SHARDS_FILE), index.shape, folder, home)


def _checksum(folder: Path) -> int:
    files = (folder / name for name in entry_files(folder) if name != INDEX_FILE)
    return _crc32(tuple((file, file.stat().st_ctime_ns) for file in files))


@lru_cache(maxsize=64)
def _crc32(stamped_files: tuple[tuple[Path, int], ...]) -> int:
    """The stamps make a process read an entry through only once, unless it changes."""
    crc, block = 0, memoryview(bytearray(1 << 18))
    for file, _ in stamped_files:
        with file.open("rb", buffering=0) as opened:
            while size := opened.readinto(block):
                crc = zlib.crc32(block[:size], crc)
    return crc
