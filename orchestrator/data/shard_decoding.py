"""Decodes picture files into shards, on this machine's cores or on the nodes of a cluster.

Whoever decodes a shard also works out all that the audit needs to know of its images. So the
process that gathers the results never holds their pixels. Of pictures that stay on S3, the nodes
read the headers too.
"""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from orchestrator.data.decoding import OnProgress, decode, survey
from orchestrator.data.duplicates import IDENTITY, Identities, identify
from orchestrator.data.images import Pixels, SourcePart
from orchestrator.data.picture_files import PackedPicture
from orchestrator.data.pictures import ImageHeader, UnreadablePicture, file_checksum
from orchestrator.data.placeholders import DOWNLOADS_AT_ONCE, is_placeholder
from orchestrator.data.shards import ShardTable, compress, save_shard
from orchestrator.limits import usable_cores
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec
from orchestrator.spec.model import Shape
from orchestrator.storage.locations import Location, RemotePath, read_range

_MOST_IMAGES, _MOST_DECODED_BYTES = 1024, 1 << 28
# A small set is still cut into about this many shards, so that all cores have work.
_LEAST_SHARDS, _LEAST_IMAGES = 64, 16
# So few pictures are read in one thread. It is the shards that are decoded side by side.
_BLOCK_IMAGES = 32
_HEADERS_IN_A_TASK = 256


class DecodedShard(NamedTuple):
    """Describes the images of one shard, or of several."""

    table: ShardTable
    identities: Identities
    """These are of the pixels before compression, so they are the same as in a raw entry."""
    peaks: Pixels
    """The brightest value in each image."""
    unreadable: dict[int, str]
    """The reason for each picture that is left out, by its position in the source."""
    file_checksums: list[int]
    """The CRC-32 of each picture's own file, also if it is left out."""


@dataclass(frozen=True)
class ShardTask:
    """Holds all that it takes to decode one shard, and can be sent to another machine."""

    action: ClassVar[str] = "Decoding"
    part: SourcePart
    first: int
    """The position of its first image in the source."""
    shape: Shape
    data: DataSpec
    reading: ReadOptions
    home: Location

    def run(self) -> DecodedShard:
        """Decodes the images, and writes the shard into `home`."""
        compressed: list[bytes] = []
        identities, peaks = [np.empty(0, IDENTITY)], [np.empty(0, np.uint8)]
        unreadable: dict[int, str] = {}
        for piece in _pieces(self.part, _BLOCK_IMAGES):
            blocks = []
            for block in decode([piece], self.shape, self.data, self.reading):
                if isinstance(block, UnreadablePicture):
                    unreadable[self.first + len(compressed) + len(unreadable)] = block.reason
                else:
                    blocks.append(block)
                    compressed += map(compress, block)
            if blocks:
                identities.append(identify(pixels := np.concatenate(blocks)))
                peaks.append(pixels.max(axis=(1, 2, 3)))
        table = save_shard(self.home, compressed)
        checksums = list(map(file_checksum, self.part.images))
        return DecodedShard(
            table, np.concatenate(identities), np.concatenate(peaks), unreadable, checksums
        )


@dataclass(frozen=True)
class HeaderTask:
    """Reads the headers of some pictures, and can be sent to another machine."""

    action: ClassVar[str] = "Looking at"
    part: SourcePart

    def run(self) -> list[ImageHeader | UnreadablePicture]:
        """Tells how each picture is stored."""
        return survey([self.part])


class _Original(NamedTuple):
    """Tells another machine where a picture's bytes are."""

    file: Location
    offset: int
    size: int | None
    """None stands for the whole file."""
    modified: int


@dataclass(frozen=True)
class NodeTask:
    """Wraps a task for a node, which may not have the files that the head has."""

    task: ShardTask | HeaderTask
    originals: list[_Original | None]
    """Where each picture is, or None if the head cannot find it either."""

    def run(self) -> Any:
        """Returns the task's result, or None if this node cannot read the very same pictures."""
        with (
            tempfile.TemporaryDirectory() as folder,
            ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool,
        ):

            def at_hand(index: int) -> Any:
                picture, original = self.task.part.images[index], self.originals[index]
                if original and isinstance(original.file, RemotePath):
                    file, offset, size, _ = original
                    copy = Path(folder, f"{index}-{file.name[-64:]}")
                    if size is None:
                        copy.write_bytes(file.read_bytes())
                    else:
                        copy.write_bytes(read_range(file, offset, size) if size else b"")
                    return str(copy)
                if _original(picture, {}) != original:
                    raise FileNotFoundError(picture)
                return picture

            try:
                pictures = list(pool.map(at_hand, range(len(self.originals))))
            except OSError:
                return None
            return replace(self.task, part=replace(self.task.part, images=pictures)).run()


@dataclass(frozen=True)
class Cluster:
    """Lends its nodes for decoding."""

    storage: Location
    """The folder that all nodes see, which has a folder of shards for each entry."""
    run: Callable[[Sequence[NodeTask]], Iterable[Any]]
    """Runs each task on some node, and gives the results in the tasks' order."""
    downloads: dict[Path, RemotePath] = field(default_factory=dict)
    """For each folder of the head's local copy, where it lies on S3."""


def read_headers(
    parts: Sequence[SourcePart], on_progress: OnProgress, cluster: Cluster | None
) -> list[ImageHeader | UnreadablePicture]:
    """Is like `survey`, but leaves it to the nodes if the pictures have not been downloaded."""
    are_files = all(isinstance(part.images, list) for part in parts)
    if not (are_files and any(is_placeholder(each) for part in parts for each in part.images)):
        return survey(parts, on_progress)
    tasks = [HeaderTask(piece) for part in parts for piece in _pieces(part, _HEADERS_IN_A_TASK)]
    found = _run(tasks, cluster, partial(on_progress, "Looking at pictures"))
    return [header for headers in found for header in headers]


def write_shards(
    parts: Sequence[SourcePart],
    shape: Shape,
    data: DataSpec,
    reading: ReadOptions,
    home: Location,
    on_progress: OnProgress,
    cluster: Cluster | None = None,
) -> DecodedShard:
    """Decodes all parts into shards in `home`, and describes the images in the parts' order."""
    total = sum(len(part.names) for part in parts)
    size = max(math.ceil(total / _LEAST_SHARDS), _LEAST_IMAGES)
    size = min(size, _MOST_IMAGES, math.ceil(_MOST_DECODED_BYTES / math.prod(shape)))
    tasks, first = [], 0
    for part in parts:
        for piece in _pieces(part, size):
            tasks.append(ShardTask(piece, first, shape, data, reading, home))
            first += len(piece.names)
    ordered: list[DecodedShard] = _run(tasks, cluster, partial(on_progress, "Decoding"))
    return DecodedShard(
        np.concatenate([each.table for each in ordered]),
        np.concatenate([each.identities for each in ordered]),
        np.concatenate([each.peaks for each in ordered]),
        {row: reason for each in ordered for row, reason in each.unreadable.items()},
        [checksum for each in ordered for checksum in each.file_checksums],
    )


def _run(
    tasks: Sequence[ShardTask | HeaderTask],
    cluster: Cluster | None,
    on_progress: Callable[[int, int], None],
) -> list[Any]:
    """Returns the tasks' results in their order. This machine runs whatever no node can."""
    results: list[Any] = [None] * len(tasks)
    done, total = 0, sum(len(task.part.names) for task in tasks)

    def gather(indices: Iterable[int], answers: Iterable[Any]) -> None:
        nonlocal done
        for index, answer in zip(indices, answers, strict=True):
            if answer is not None:
                results[index] = answer
                on_progress(done := done + len(tasks[index].part.names), total)

    if cluster:
        sent = [
            NodeTask(task, [_original(each, cluster.downloads) for each in task.part.images])
            for task in tasks
        ]
        gather(range(len(tasks)), cluster.run(sent))
    left = [index for index, result in enumerate(results) if result is None]
    pool = ThreadPoolExecutor(usable_cores())
    try:
        gather(left, pool.map(lambda index: tasks[index].run(), left))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _pieces(part: SourcePart, size: int) -> Iterator[SourcePart]:
    for first in range(0, len(part.names), size):
        rows = slice(first, first + size)
        yield SourcePart(part.split, part.images[rows], [], part.names[rows])


def _original(picture: str | PackedPicture, downloads: dict[Path, RemotePath]) -> _Original | None:
    file = Path(picture if isinstance(picture, str) else picture.file)
    if not os.access(file, os.R_OK):
        return None
    offset, size = (0, None) if isinstance(picture, str) else picture[1:]
    for folder, remote in downloads.items():
        if file.is_relative_to(folder):
            return _Original(remote / str(file.relative_to(folder)), offset, size, 0)
    status = file.stat()
    return _Original(file, offset, status.st_size if size is None else size, status.st_mtime_ns)
