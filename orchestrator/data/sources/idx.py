"""Reads IDX, the format of MNIST and its relatives."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from orchestrator.data.images import (
    LabelledImages,
    Pixels,
    SourceContents,
    SourcePart,
    SplitName,
    numbered,
)
from orchestrator.data.sources.names import split_named
from orchestrator.errors import InputError

_UNSIGNED_BYTE = 8


def find_pairs(path: Path) -> list[tuple[Path, Path]]:
    """Finds the image files in a folder, or takes the one named, each with its labels."""
    files = sorted(path.glob("*images*idx3*")) if path.is_dir() else [path]
    # A download and what it unpacks to often lie side by side.
    unique = {file.name.removesuffix(".gz"): file for file in files if file.is_file()}
    pairs = []
    for name, images in unique.items():
        stem = name.replace("images", "labels").replace("idx3", "idx1")
        labels = [each for each in (stem, f"{stem}.gz") if images.with_name(each).is_file()]
        if not labels or stem == name:
            raise InputError(
                f"{images} has no file of labels beside it, such as train-labels-idx1-ubyte"
            )
        pairs.append((images, images.with_name(labels[0])))
    if not pairs:
        raise InputError(f"{path} has no file such as train-images-idx3-ubyte")
    return pairs


def read_pairs(path: Path) -> SourceContents:
    """Reads the user's IDX files, and takes each one's split from its name."""
    parts: dict[SplitName, SourcePart] = {}
    for images_file, labels_file in find_pairs(path):
        prefix = images_file.name.partition("images")[0].strip("-_.").replace("t10k", "test")
        if (split := split_named(prefix) or "train") in parts:
            raise InputError(
                f"{path} has several sets of {split} images; name one file in data.path"
            )
        read = read_labelled(images_file, labels_file)
        labels = list(map(str, read.labels.tolist()))
        parts[split] = SourcePart(
            split, np.asarray(read.images), labels, numbered(images_file.name, len(labels))
        )
    return SourceContents(list(parts.values()))


def read_labelled(images_file: Path, labels_file: Path) -> LabelledImages:
    """Reads one file of images together with its file of labels."""
    images, labels = read_idx(images_file, 3), read_idx(labels_file, 1)
    if len(images) != len(labels):
        raise InputError(
            f"{images_file} has {len(images):,} images, but {labels_file} {len(labels):,} labels"
        )
    return LabelledImages(images[..., np.newaxis], labels.astype(np.int64))


def read_idx(path: Path, dimensions: int) -> Pixels:
    """Reads one IDX file of bytes, gzipped or not."""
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
