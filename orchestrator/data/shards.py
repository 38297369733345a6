"""Stores images compactly: each is compressed on its own, and many lie end to end in a shard.

A table says where each image is, so a reader fetches just the images that it needs, in any order.
"""

import hashlib
import math
import os
import shutil
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from orchestrator.data.conversion import are_bands
from orchestrator.data.images import Indices, Pixels
from orchestrator.errors import InputError
from orchestrator.limits import usable_cores
from orchestrator.spec.model import Shape
from orchestrator.storage.files import atomic_write
from orchestrator.storage.locations import Location, read_range

LIMIT_VARIABLE = "ORCHESTRATOR_SHARD_CACHE_GB"
SHARD_SUFFIX, FETCHED_FILE = ".shard", "fetched"
SHARD_ROW = np.dtype([("shard", "<u8"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u4")])
"""Where one compressed image is, and its CRC-32."""
ShardTable = NDArray[np.void]

_DEFAULT_GB = 20
_READS_AT_ONCE = 16
# Images larger than this are as a rule shrunk for the network, which hides more of JPEG's error.
_LARGE_PIXELS = 320 * 320


def jpeg_quality(shape: Shape) -> int | None:
    """Returns None for bands, which are compressed without loss."""
    if are_bands(shape[0]):
        return None
    return 85 if shape[1] * shape[2] > _LARGE_PIXELS else 90


def compress(image: Pixels) -> bytes:
    """Encodes one image (height, width, channel). Runs record the checksum of the result."""
    height, width, channels = image.shape
    if not (quality := jpeg_quality((channels, height, width))):
        return zlib.compress(image.tobytes(), 1)
    picture = Image.fromarray(image[..., 0] if channels == 1 else image)
    picture.save(file := BytesIO(), "JPEG", quality=quality, subsampling="4:2:0")
    return file.getvalue()


def save_shard(folder: Location, images: Sequence[bytes]) -> ShardTable:
    """Writes compressed images as a shard.

    It is named after its content, so it does no harm if two machines write it.
    """
    table, content = np.zeros(len(images), SHARD_ROW), b"".join(images)
    table["shard"] = shard = int.from_bytes(hashlib.sha256(content).digest()[:8])
    table["size"] = sizes = [len(each) for each in images]
    table["offset"] = np.cumsum(sizes) - sizes
    table["checksum"] = [zlib.crc32(each) for each in images]
    if images:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / _shard_name(shard)) as draft:
            draft.write_bytes(content)
    return table


class ShardedImages:
    """Reads like an array (image, height, width, channel), and decodes the rows that are asked for.

    `home` has the shards. If that is not the cache's `entry`, it is a cluster's shared storage.
    """

    def __init__(self, table: ShardTable, shape: Shape, entry: Path, home: Location) -> None:
        self.table, self.home, self.is_remote = table, home, home != entry
        self.shape: tuple[int, ...] = len(table), *shape[1:], shape[0]
        self.nbytes = math.prod(self.shape)
        self._entry = entry

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Indices) -> Pixels:
        images = np.empty((len(rows), *self.shape[1:]), np.uint8)
        list(self._threads.map(self._decode_into, images, rows.tolist()))
        return images

    def shard_names(self) -> list[str]:
        """Names the files in `home` that hold the images."""
        return [_shard_name(each) for each in np.unique(self.table["shard"]).tolist()]

    @cached_property
    def _fetched(self) -> "_FetchedImages | None":
        return _FetchedImages(self._entry, self.table) if self.is_remote else None

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        # Fetching is mostly waiting, so it gains from more threads than there are cores.
        cores = min(usable_cores(), _READS_AT_ONCE)
        return ThreadPoolExecutor(_READS_AT_ONCE if self.is_remote else cores)

    def _decode_into(self, image: Pixels, row: int) -> None:
        content = self._read(row)
        if are_bands(self.shape[-1]):
            values = np.frombuffer(zlib.decompress(content), np.uint8)
        else:
            values = np.asarray(Image.open(BytesIO(content), formats=["JPEG"]))
        image[:] = values.reshape(image.shape)

    def _read(self, row: int) -> bytes:
        shard, offset, size, checksum = self.table[row].item()
        if self._fetched and zlib.crc32(content := self._fetched.read(row, size)) == checksum:
            return content
        file = self.home / _shard_name(shard)
        try:
            content = read_range(file, offset, size)
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror or error}") from None
        if zlib.crc32(content) != checksum:
            raise InputError(f"{file} is damaged. Delete it, and the pictures are decoded again")
        if self._fetched:
            self._fetched.keep(row, content)
        return content


class _FetchedImages:
    """Keeps fetched images in a sparse local file, in which each row has its own place.

    A place that is empty or half written fails its checksum, so processes share the file without a
    lock. Nothing is evicted, since in a shuffled epoch all images are equally likely to be read.
    """

    def __init__(self, entry: Path, table: ShardTable) -> None:
        self.file = entry / FETCHED_FILE
        self.offsets = np.cumsum(table["size"], dtype=np.int64) - table["size"]
        try:
            self.limit = int(float(text := os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB) * 1e9)
        except (ValueError, OverflowError):
            problem = f"{LIMIT_VARIABLE} must be a number of gigabytes, not '{text}'"
            raise InputError(problem) from None

    def read(self, row: int, size: int) -> bytes:
        with suppress(OSError):
            return read_range(self.file, int(self.offsets[row]), size)
        return b""

    def keep(self, row: int, content: bytes) -> None:
        """Stops at the limit, or once the file is as large as what the disk has left."""
        with suppress(OSError):
            descriptor = os.open(self.file, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                used = os.fstat(descriptor).st_blocks * 512
                if used + len(content) <= min(self.limit, shutil.disk_usage(self.file).free):
                    os.pwrite(descriptor, content, int(self.offsets[row]))
            finally:
                os.close(descriptor)


def _shard_name(shard: int) -> str:
    return f"{shard:016x}{SHARD_SUFFIX}"
