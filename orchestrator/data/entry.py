"""Reads and writes one cache entry: raw pixels that are mapped into memory, and their index."""

import hashlib
import math
import shutil
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.audit import DuplicateGroups
from orchestrator.data.bands import unread_pages
from orchestrator.data.decoding import (
    OnProgress,
    decode,
    map_pixels,
    plan_decoding,
    require_all_bits,
    require_one_range,
    survey,
    unreadable_error,
    write_pixels,
)
from orchestrator.data.duplicates import Identities, find_copies, fingerprints, identify
from orchestrator.data.images import (
    LEFT_OUT,
    SPLITS,
    DecodedData,
    Indices,
    LabelledImages,
    Labels,
    Pixels,
    SourceContents,
)
from orchestrator.data.labels import class_name, encode_labels, find_classes, label_ids
from orchestrator.data.pictures import ImageHeader
from orchestrator.data.sources.reading import source_digest
from orchestrator.errors import InputError, SpecError
from orchestrator.runs.records.base import Record, format_shape
from orchestrator.runs.records.data import Audit, ReadOptions
from orchestrator.spec.data import DataSpec, TaskName
from orchestrator.spec.model import Shape
from orchestrator.storage.files import atomic_write, read_record, write_record, write_text
from orchestrator.storage.locations import Location

PIXELS_FILE, INDEX_FILE = "pixels", "index.json"
_COLUMNS_FILE, _NAMES_FILE, _IDENTITIES_FILE = "columns.npy", "names", "identities.npy"
_ASPECTS_FILE, _LABELS_FILE = "aspects.npy", "labels.npy"
_BLOCK_BYTES = 1 << 24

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
    """Names the files that an entry has. Only the user's own data has all of them.

    The index comes last, so a copy that is made in this order is whole once it has its index.
    """
    names = PIXELS_FILE, _COLUMNS_FILE, _NAMES_FILE, _IDENTITIES_FILE, _ASPECTS_FILE, _LABELS_FILE
    return [name for name in (*names, INDEX_FILE) if (folder / name).exists()]


def read_entry(folder: Path) -> DecodedData | None:
    """Opens an entry, or returns None if it is missing or damaged."""
    try:
        if (index := read_record(folder / INDEX_FILE, CacheEntryIndex)) is None:
            return None
        pixels = map_pixels(folder / PIXELS_FILE, index.count, index.shape)
        labels, splits, groups = np.load(folder / _COLUMNS_FILE)
        labels = labels if index.task == "multiclass" else np.load(folder / _LABELS_FILE)
        columns = labels, splits, groups
        aspects = np.load(file) if (file := folder / _ASPECTS_FILE).exists() else None
        if index.checksum is None:
            digest = _digest(
                pixels, columns, index.classes, index.shape, is_own_data=bool(index.audit)
            )
            is_intact = index.digest == digest
        else:
            is_intact = index.checksum == _checksum(folder)
    except (InputError, FileNotFoundError, ValueError, EOFError):
        return None
    if not is_intact:
        return None
    facts = index.digest, index.audit, folder, index.reading, index.source_digest, index.task
    return DecodedData(
        index.classes, LabelledImages(pixels, labels, aspects), splits, groups, *facts
    )


def read_identities(decoded: DecodedData) -> Identities:
    """Returns the hash and the signature of each image in an entry."""
    file = decoded.folder / _IDENTITIES_FILE
    return np.load(file) if file.exists() else identify(decoded.pool.images)


def read_fingerprints(decoded: DecodedData) -> NDArray[np.uint64]:
    """Returns only the hashes, which are much quicker to work out for built-in data."""
    file = decoded.folder / _IDENTITIES_FILE
    return np.load(file)["fingerprint"] if file.exists() else fingerprints(decoded.pool.images)


def write_entry(
    folder: Path,
    contents: SourceContents,
    data: DataSpec,
    largest_side: int,
    on_progress: OnProgress,
) -> None:
    """Decodes and audits what a source holds, and writes it as an entry."""
    what, parts = data.path or data.source, contents.parts
    classes, surveyed = find_classes(contents, what), survey(parts, on_progress)
    shape, reading = plan_decoding(contents, surveyed, data, largest_side)
    names = [class_name(name) for part in parts for name in part.names]
    require_room(folder, len(names), shape)
    with atomic_write(folder / PIXELS_FILE) as draft:
        # The stated range is in `reading` now, which also notices a split that departs from it.
        blocks = decode(parts, shape, data.model_copy(update={"pixel_range": None}), reading)
        kept, unreadable = write_pixels(draft, blocks, len(names), on_progress)
        skipped = [[names[row], reason] for row, reason in unreadable.items()]
        if skipped and not (data.skip_unreadable and len(kept)):
            raise unreadable_error(skipped, len(names), data)

    pixels, rows = map_pixels(folder / PIXELS_FILE, len(kept), shape), kept.tolist()
    names, labels = [names[row] for row in rows], encode_labels(parts, classes, contents.task)[kept]
    splits = np.concatenate([np.full(len(p.labels), SPLITS.index(p.split)) for p in parts])[kept]
    groups, audit, files_digest = np.arange(len(kept)), None, None
    # A published dataset keeps its published splits, so that scores compare with others'.
    if not data.is_built_in:
        headers = [header for row in rows if isinstance(header := surveyed[row], ImageHeader)]
        if not data.bits:
            require_all_bits(pixels, headers, splits)
            if not data.pixel_range:
                require_one_range(pixels, splits, what)
        _save(folder / _IDENTITIES_FILE, identities := identify(pixels, headers))
        sides = [each[:2] if data.resize == "stretch" else shape[1:] for each in headers]
        _save(folder / _ASPECTS_FILE, np.array([w / h for h, w in sides], np.float32))
        named = [group for part in parts for group in part.groups or [""] * len(part.labels)]
        copies = DuplicateGroups(
            find_copies(identities, near=data.near_copies), [named[row] or None for row in rows]
        )
        if contents.task == "multiclass":
            copies.refuse_copied_class(names, labels, classes, data, reading)
        joined_splits = splits
        if contents.task == "multilabel":
            labels, joined_splits = copies.with_tags_joined(labels, splits)
        notes = contents.notes + unread_pages(headers, shape)
        audit = copies.audit(names, label_ids(labels), splits, headers, skipped, notes)
        files_digest = source_digest(contents)
        splits, groups = copies.without_leaks(splits), copies.groups
        splits[joined_splits == LEFT_OUT] = LEFT_OUT
    columns = labels, splits, groups
    index = CacheEntryIndex(
        source=what,
        classes=classes,
        shape=shape,
        count=len(kept),
        digest=_digest(pixels, columns, classes, shape, is_own_data=bool(audit)),
        audit=audit,
        reading=reading,
        source_digest=files_digest,
        task=contents.task,
    )
    finish_entry(folder, index, columns, names)


def finish_entry(
    folder: Path, index: CacheEntryIndex, columns: Columns, names: Sequence[str]
) -> None:
    """Writes all that follows the pixels."""
    labels, splits, groups = columns
    _save(folder / _COLUMNS_FILE, np.stack([label_ids(labels), splits, groups]))
    if index.task != "multiclass":
        _save(folder / _LABELS_FILE, labels)
    write_text(folder / _NAMES_FILE, "\0".join(names))
    write_record(folder / INDEX_FILE, index.model_copy(update={"checksum": _checksum(folder)}))


def require_room(folder: Path, count: int, shape: Shape) -> None:
    """Refuses images that would not fit on the cache's disk once they are decoded."""
    if (needed := count * math.prod(shape)) > (free := shutil.disk_usage(folder).free):
        raise SpecError(
            "data.size",
            f"{count:,} images of {format_shape(shape)} take {needed / 1e6:,.0f} MB, and the cache "
            f"in {folder.parent} has {free / 1e6:,.0f} MB free",
        )


def _save(file: Path, array: NDArray[Any]) -> None:
    with atomic_write(file) as draft, draft.open("wb") as opened:
        np.save(opened, array)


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


def _digest(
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
