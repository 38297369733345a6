"""Completes a JPEG that lacks only its end, and refuses one that has lost part of its picture.

Pillow's `LOAD_TRUNCATED_IMAGES` would accept both, and it holds for the whole process.
"""

import re
from io import BytesIO
from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

END_MARKER = b"\xff\xd9"
_MOST_MISSING = 0.05
_BLOCK = 8
_FRAME_HEADER = re.compile(rb"\xff[\xc0-\xc2]\x00[\x0b\x11\x14]\x08")
_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
# Noise for the decoder to go on with. Some files go on only after the right restart marker.
_NOISE = b"".join(
    Random(index).randbytes(256).replace(b"\xff", b"") + bytes([0xFF, 0xD0 + index % 8])
    for index in range(9)
)


def completed(content: bytes) -> bytes:
    """Returns the file with an end marker, or raises `ValueError` if too much of it is missing."""
    # An interrupted download may leave zeros where the rest would be.
    content = content[: len(content.rstrip(b"\0")) + 1].removesuffix(b"\xff")
    if not _reaches_its_last_scan(content):
        raise ValueError("image file is truncated before its last scan")
    if (missing := _missing_share(content)) > _MOST_MISSING:
        raise ValueError(f"image file is truncated, and {missing:.0%} of the picture is missing")
    return content + END_MARKER


def _reaches_its_last_scan(content: bytes) -> bool:
    """A progressive JPEG has many scans, which between them finish 64 coefficients a channel."""
    # The frames before the last one are those of thumbnails.
    start = max((each.end() for each in _FRAME_HEADER.finditer(content)), default=0)
    finished = 0
    for scan in _SCAN_HEADER.finditer(content, start):
        header = content[scan.end() : scan.end() + scan[0][-1] - 2]
        if len(header) == scan[0][-1] - 2:
            channels, *_, first, last, bits_left = header
            finished += 0 if bits_left & 0x0F else channels * (last - first + 1)
    return finished >= _BLOCK**2 * JpegImageFile(BytesIO(content)).layers


def _missing_share(content: bytes) -> float:
    """Decodes the file with two endings. The picture is missing from where they first differ."""
    differs = (_decoded(content + END_MARKER) != _decoded(content + _NOISE + END_MARKER)).any(2)
    # The edges of a block are left out, as its colour bleeds into the block beside it.
    differs = differs[2::4, 2::4] if min(differs.shape) > _BLOCK else differs
    if not differs.any():
        return 0
    # Blocks are stored in strips, each from left to right.
    strip = _BLOCK // 4 * max(layer[2] for layer in JpegImageFile(BytesIO(content)).layer)
    top = differs.any(axis=1).argmax() // strip * strip
    left = differs[top : top + strip].any(axis=0).argmax()
    return float((differs[top:].size - differs[top : top + strip, :left].size) / differs.size)


def _decoded(content: bytes) -> NDArray[np.uint8]:
    return np.atleast_3d(np.asarray(JpegImageFile(BytesIO(content))))
