"""Makes a cache entry of a source: decodes its images, raw or compact, and audits them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orchestrator.data.audit import DuplicateGroups
from orchestrator.data.bands import unread_pages
from orchestrator.data.conversion import are_bands
from orchestrator.data.decoding import (
    TOLERATED_EXCESS,
    OnProgress,
    decode,
    map_pixels,
    plan_decoding,
    require_all_bits,
    require_one_range,
    unreadable_error,
    write_pixels,
)
from orchestrator.data.duplicates import Identities, find_copies, identify, with_headers
from orchestrator.data.entry import (
    ASPECTS_FILE,
    IDENTITIES_FILE,
    PIXELS_FILE,
    SHARDS_FILE,
    CacheEntryIndex,
    data_digest,
    finish_entry,
    link_shards,
    require_room,
    save_array,
)
from orchestrator.data.images import LEFT_OUT, SPLITS, Pixels, SourceContents, SourcePart
from orchestrator.data.labels import class_name, encode_labels, find_classes, label_ids
from orchestrator.data.pictures import ImageHeader, UnreadablePicture, file_checksum
from orchestrator.data.shard_decoding import Cluster, read_headers, write_shards
from orchestrator.data.shards import jpeg_quality
from orchestrator.data.sources.reading import source_digest
from orchestrator.errors import SpecError
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec
from orchestrator.spec.model import Shape
from orchestrator.storage.files import atomic_write

_MOST_RAW_BYTES = 8 * 10**9
# In smaller pictures, JPEG would blur details that the network sees.
_LEAST_COMPACT_SIDE = 96


class _Written(NamedTuple):
    """Has what the audit needs of the images that were written, in either form."""

    unreadable: dict[int, str]
    brightness: Pixels
    """For each image, values whose largest is that of its pixels."""
    content: Pixels
    """For each image, bytes that change whenever its pixels do."""
    identify: Callable[[], Identities]
    file_checksum: Callable[[Any], int] = file_checksum


def write_entry(
    folder: Path,
    contents: SourceContents,
    data: DataSpec,
    largest_side: int,
    on_progress: OnProgress,
    cluster: Cluster | None = None,
) -> None:
    """Decodes and audits what a source holds, and writes it as an entry."""
    what, parts = data.path or data.source, contents.parts
    classes, surveyed = find_classes(contents, what), read_headers(parts, on_progress, cluster)
    shape, reading = plan_decoding(contents, surveyed, data, largest_side)
    names = [class_name(name) for part in parts for name in part.names]
    # The stated range is in `reading` now, which also notices a split that departs from it.
    settings = data.model_copy(update={"pixel_range": None})
    is_compact = _is_compact(parts, surveyed, shape, data)
    write = partial(_write_compact, cluster=cluster) if is_compact else _write_raw
    written = write(folder, parts, shape, settings, reading, on_progress)
    kept = np.delete(np.arange(len(names)), list(written.unreadable))
    skipped = [[names[row], reason] for row, reason in written.unreadable.items()]
    if skipped and not (data.skip_unreadable and len(kept)):
        raise unreadable_error(skipped, len(names), data)

    rows = kept.tolist()
    names, labels = [names[row] for row in rows], encode_labels(parts, classes, contents.task)[kept]
    splits = np.concatenate([np.full(len(p.labels), SPLITS.index(p.split)) for p in parts])[kept]
    groups, audit, files_digest = np.arange(len(kept)), None, None
    # A published dataset keeps its published splits, so that scores compare with others'.
    if not data.is_built_in:
        headers = [header for row in rows if isinstance(header := surveyed[row], ImageHeader)]
        if not data.bits:
            require_all_bits(written.brightness, headers, splits)
            if not data.pixel_range:
                require_one_range(written.brightness, splits, what)
        save_array(
            folder / IDENTITIES_FILE, identities := with_headers(written.identify(), headers)
        )
        sides = [each[:2] if data.resize == "stretch" else shape[1:] for each in headers]
        save_array(folder / ASPECTS_FILE, np.array([w / h for h, w in sides], np.float32))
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
        notes += _compression_notes(shape) if is_compact else []
        audit = copies.audit(names, label_ids(labels), splits, headers, skipped, notes)
        files_digest = source_digest(contents, written.file_checksum)
        splits, groups = copies.without_leaks(splits), copies.groups
        splits[joined_splits == LEFT_OUT] = LEFT_OUT
    columns = labels, splits, groups
    index = CacheEntryIndex(
        source=what,
        classes=classes,
        shape=shape,
        count=len(kept),
        digest=data_digest(written.content, columns, classes, shape, is_own_data=bool(audit)),
        audit=audit,
        reading=reading,
        source_digest=files_digest,
        task=contents.task,
    )
    finish_entry(folder, index, columns, names)


def may_be_compact(count: int, data: DataSpec, largest_side: int) -> bool:
    """Guesses the form before any header is read. This decides only who downloads the pictures."""
    if data.cache != "auto":
        return data.cache == "compact"
    sides = data.sides or [largest_side * TOLERATED_EXCESS] * 2
    is_large = count * (data.channels or 3) * math.prod(sides) > _MOST_RAW_BYTES
    return is_large and min(sides) >= _LEAST_COMPACT_SIDE


def _is_compact(
    parts: Sequence[SourcePart],
    headers: Sequence[ImageHeader | UnreadablePicture],
    shape: Shape,
    data: DataSpec,
) -> bool:
    """The form changes the pixels, so it follows from the data alone and never from the machine."""
    are_files = all(isinstance(part.images, list) for part in parts)
    if data.cache == "compact" and not are_files:
        raise SpecError("data.cache", "compact is for picture files, and this data has arrays")
    if data.cache != "auto":
        return data.cache == "compact"
    # Whoever stored their pictures without loss may need every pixel as it is.
    lossy = sum(isinstance(each, ImageHeader) and each.is_lossy for each in headers)
    are_photos = are_files and 2 * lossy > len(headers) and not are_bands(shape[0])
    is_large = len(headers) * math.prod(shape) > _MOST_RAW_BYTES
    return are_photos and is_large and min(shape[1:]) >= _LEAST_COMPACT_SIDE


def _write_raw(
    folder: Path,
    parts: Sequence[SourcePart],
    shape: Shape,
    data: DataSpec,
    reading: ReadOptions,
    on_progress: OnProgress,
) -> _Written:
    require_room(folder, total := sum(len(part.names) for part in parts), shape)
    with atomic_write(folder / PIXELS_FILE) as draft:
        blocks = decode(parts, shape, data, reading)
        kept, unreadable = write_pixels(draft, blocks, total, on_progress)
    # An empty file cannot be mapped.
    pixels = np.empty(0, np.uint8)
    if len(kept):
        pixels = map_pixels(folder / PIXELS_FILE, len(kept), shape)
    return _Written(unreadable, pixels, pixels, lambda: identify(pixels))


def _write_compact(
    folder: Path,
    parts: Sequence[SourcePart],
    shape: Shape,
    data: DataSpec,
    reading: ReadOptions,
    on_progress: OnProgress,
    cluster: Cluster | None,
) -> _Written:
    pictures = [picture for part in parts for picture in part.images]
    if cluster:
        link_shards(folder, home := cluster.storage / folder.name)
    else:
        require_room(home := folder, len(pictures), shape, is_compact=True)
    shards = write_shards(parts, shape, data, reading, home, on_progress, cluster)
    save_array(folder / SHARDS_FILE, shards.table)
    hashes = np.stack([shards.identities["fingerprint"], shards.table["checksum"]], axis=1)
    checksums = dict(zip(pictures, shards.file_checksums, strict=True))
    return _Written(
        shards.unreadable,
        shards.peaks,
        hashes.view(np.uint8),
        lambda: shards.identities,
        checksums.__getitem__,
    )


def _compression_notes(shape: Shape) -> list[str]:
    if not (quality := jpeg_quality(shape)):
        return []
    return [
        f"The resized pictures are cached as JPEG of quality {quality}, and are trained and scored "
        f"in that form. data.cache: raw keeps their exact pixels."
    ]
