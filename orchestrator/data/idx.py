"""IDX, the format of MNIST and its relatives."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from orchestrator.data.images import Labelled, Pixels
from orchestrator.errors import InputError

_UNSIGNED_BYTE = 8


def read_labelled(images_file: Path, labels_file: Path) -> Labelled:
    images, labels = read_idx(images_file, 3), read_idx(labels_file, 1)
    if len(images) != len(labels):
        raise InputError(
            f"{images_file} has {len(images):,} images, but {labels_file} {len(labels):,} labels"
        )
    return Labelled(images[..., np.newaxis], labels.astype(np.int64))


def read_idx(path: Path, dimensions: int) -> Pixels:
    try:
        content = path.read_bytes()
        # By content, as browsers unpack downloads and leave the name as it was.
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    header_size = 4 + 4 * dimensions
    if content[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]) or len(content) < header_size:
        raise InputError(f"{path} is not an IDX file of {'images' if dimensions > 1 else 'labels'}")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
    size, expected = len(content) - header_size, math.prod(shape)
    if size != expected:
        raise InputError(f"{path} is damaged: it has {size:,} values, not {expected:,}")
    if not size:
        raise InputError(f"{path} is empty")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)
