"""From a picture file to pixels. Training and prediction both come through here."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orchestrator.data.images import Pixels
from orchestrator.runs.records.base import Shape
from orchestrator.spec.data import Resize

MAX_PIXELS = 250_000_000
_READABLE = ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .jp2 .tga"
# These are pictures too, so they are named as unreadable and not passed over as clutter.
_UNREADABLE = ".heic .heif .jxl .dcm .dng .cr2 .nef .arw"
_SUFFIXES = (*_READABLE.split(), *_UNREADABLE.split())
# Not EPS and the like, which Pillow hands to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")
_GREY_MODES = ("1", "L", "LA", "F")
_TURNED = (5, 6, 7, 8)
_FILTER = Image.Resampling.BILINEAR
# Below this, a picture is mostly Python's work, and threads only fight over the interpreter.
_THREADED_BYTES = 6_000
_CHUNK_FILES = 32

Answer = TypeVar("Answer")
Picture = str | Image.Image
"""A file's path or, from Python, an image that is open already."""


@dataclass(frozen=True)
class Unreadable:
    reason: str


@dataclass(frozen=True)
class Header:
    height: int
    width: int
    is_grey: bool
    is_deep: bool = False


def is_picture(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def read_header(path: Picture) -> Header:
    with _opened(path) as picture:
        # PNG would decode its pixels to look for EXIF data after them.
        is_turned = (
            "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation) in _TURNED
        )
        width, height = picture.size[::-1] if is_turned else picture.size
        is_grey = picture.mode in _GREY_MODES or picture.mode.startswith("I")
        return Header(height, width, is_grey, picture.mode.startswith("I"))


def read_picture(path: Picture, shape: Shape, resize: Resize, bits: int = 16) -> Pixels:
    with _opened(path) as picture:
        # JPEG can decode straight to a fraction of its size.
        picture.draft(None, (2 * max(shape[1:]),) * 2)
        picture.load()
        if picture.format != "PNG" or picture.info:
            ImageOps.exif_transpose(picture, in_place=True)
        return fitted(_in_eight_bits(picture, bits), shape, resize)


def fitted(picture: Image.Image, shape: Shape, resize: Resize) -> Pixels:
    """As (height, width, channel)."""
    channels, height, width = shape
    picture = _flattened(picture)
    if picture.mode != (mode := "L" if channels == 1 else "RGB"):
        picture = picture.convert(mode)
    if picture.size != (size := (width, height)):
        if resize == "stretch":
            picture = picture.resize(size, _FILTER)
        else:
            picture = (ImageOps.fit if resize == "crop" else ImageOps.pad)(picture, size, _FILTER)
    return np.frombuffer(picture.tobytes(), np.uint8).reshape(height, width, channels)


def read_each(
    read: Callable[[Picture], Answer], paths: Sequence[Picture]
) -> Iterator[Answer | Unreadable]:
    """In order, on every core, and never far ahead of the caller."""

    def read_chunk(chunk: Iterable[Picture]) -> list[Answer | Unreadable]:
        return [_or_reason(read, path) for path in chunk]

    threads = (os.cpu_count() or 1) if _are_large(paths) else 1
    chunks = (paths[first : first + _CHUNK_FILES] for first in range(0, len(paths), _CHUNK_FILES))
    # Pillow warns of sizes and damaged metadata, which we either refuse or do not need.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        if threads == 1:
            yield from (_or_reason(read, path) for path in paths)
            return
        ahead = deque(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 1))
            yield from ahead.popleft().result()


def _are_large(paths: Sequence[Picture]) -> bool:
    sample = (Path(p) for p in paths[:: max(1, len(paths) // 16)] if isinstance(p, str))
    return any(file.is_file() and file.stat().st_size > _THREADED_BYTES for file in sample)


def _or_reason(read: Callable[[Picture], Answer], path: Picture) -> Answer | Unreadable:
    try:
        return read(path)
    except UnidentifiedImageError:
        if str(path).lower().endswith(tuple(_UNREADABLE.split())):
            return Unreadable("this format cannot be read; convert it to JPEG or PNG")
        return Unreadable(
            "not a picture" if Path(str(path)).stat().st_size else "the file is empty"
        )
    except Image.DecompressionBombError:
        return Unreadable(f"it has more than {MAX_PIXELS:,} pixels")
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        return Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__)


@contextmanager
def _opened(path: Picture) -> Iterator[Image.Image]:
    if isinstance(path, Image.Image):
        yield ImageOps.exif_transpose(path)
        return
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its limit.
    with Image.open(path, formats=_FORMATS) as picture:
        yield picture


def _in_eight_bits(picture: Image.Image, bits: int) -> Image.Image:
    """Pillow's own conversion would clip 16 bits, and so turn nearly everything white."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values, top = np.asarray(picture), 1 if picture.mode == "F" else 2**bits - 1
    if not (values.min() >= 0 and values.max() <= top):
        raise ValueError(f"its values lie outside 0 to {top}")
    return Image.fromarray((values * (255 / top)).round().astype(np.uint8))


def _flattened(picture: Image.Image) -> Image.Image:
    """On white, as viewers show it; but on black if nothing would be left to see."""
    if not picture.has_transparency_data:
        return picture
    layer = picture.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    if flat.convert("L").getextrema() == (255, 255):
        return Image.alpha_composite(Image.new("RGBA", layer.size, "black"), layer)
    return flat
