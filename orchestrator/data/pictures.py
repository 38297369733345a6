"""Decodes picture files to pixels. Training and prediction both come through here."""

import re
import threading
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orchestrator.data.conversion import (
    are_bands,
    fitted,
    in_eight_bits,
    looks_like_alpha,
    require_channels,
)
from orchestrator.data.images import Pixels
from orchestrator.data.picture_files import (
    MAX_PIXELS,
    SMALL_FILE_BYTES,
    PackedPicture,
    Picture,
    binary_file,
    loaded,
    opened,
)
from orchestrator.data.placeholders import download_originals
from orchestrator.limits import usable_cores
from orchestrator.spec.data import FourthChannel, Resize
from orchestrator.spec.model import Shape

_READABLE = (
    ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .heic .heif .hif .ppm .pgm .pbm "
    ".jp2 .tga"
)
# These are pictures too, so they are named as unreadable and not passed over as clutter.
_UNREADABLE = ".jxl .dcm .dng .cr2 .nef .arw"
_SUFFIXES = (*_READABLE.split(), *_UNREADABLE.split())
_GREY_MODES = ("1", "L", "LA", "F")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF", "JPEG2000", "GIF")
_DEEP_COLOUR = re.compile(r";16[BLN]\b")
_TURNED = (5, 6, 7, 8)
_CHUNK_FILES = 32
_settings_lock, _user_settings = threading.Lock(), ExitStack()
_reading_threads: set[int] = set()


Answer = TypeVar("Answer")


@dataclass(frozen=True)
class UnreadablePicture:
    """Stands in for a picture that cannot be read, and says why."""

    reason: str


class ImageHeader(NamedTuple):
    """Tells how an image is stored, as far as that is known without decoding it."""

    height: int
    width: int
    is_grey: bool
    is_deep: bool = False
    """Whether it has more than 8 bits a channel."""
    is_lossy: bool = False
    bands: int | None = None
    """How many channels it has, if it is not grey or RGB. A fourth may yet be transparency."""
    is_array: bool = False
    """Whether it is a file that only tifffile can read, whose values are scaled as an array's."""
    pages: int = 1


class StoredValues(NamedTuple):
    """A file's values (height, width, channel), which are yet to be scaled and resized."""

    values: NDArray[Any]


def is_picture(name: str) -> bool:
    """Tells by its ending whether a file is meant to be a picture."""
    return name.lower().endswith(_SUFFIXES)


def file_checksum(path: str | PackedPicture) -> int:
    """Returns a file's CRC-32, or -1 if it cannot be read, which decoding goes on to report."""
    try:
        with binary_file(path) as file:
            return zlib.crc32(file.read())
    except OSError:
        return -1


def read_header(path: Picture) -> ImageHeader:
    """Reads a picture's size and kind without decoding its pixels."""
    with opened(path) as (picture, layout):
        bands, pages = None, layout.pages if layout else 1
        if layout and (layout.has_fourth_channel or not layout.is_picture):
            bands = layout.bands if are_bands(layout.bands) else None
        if picture is None:
            assert layout
            return ImageHeader(layout.height, layout.width, False, bands=bands, is_array=True)
        # PNG would decode its pixels to look for EXIF data after them.
        is_turned = (
            "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation) in _TURNED
        )
        width, height = picture.size[::-1] if is_turned else picture.size
        is_grey = picture.mode in _GREY_MODES or picture.mode.startswith("I")
        is_lossy = picture.format in _LOSSY_FORMATS or picture.mode == "P"
        bands = 4 if picture.mode == "RGBA" else bands
        return ImageHeader(height, width, is_grey, _is_deep(picture), is_lossy, bands, pages=pages)


def read_picture(
    path: Picture,
    shape: Shape,
    resize: Resize,
    bits: int | None = None,
    fourth_channel: FourthChannel | None = None,
) -> Pixels | StoredValues:
    """Decodes a picture. Without `bits` or `fourth_channel`, one that needs them is refused.

    Bands are returned as they are stored, since what their values mean is decided for all images.
    """
    with opened(path, shape[0]) as (picture, layout):
        if picture is None:
            assert layout
            return StoredValues(layout.values())
        is_deep = _is_deep(picture)
        picture = loaded(picture, path, jpeg_draft_size(shape))
        if picture.mode == "RGBA" and not fourth_channel and not _is_transparent(picture):
            raise ValueError(
                "its fourth channel does not look like transparency; --set "
                "data.fourth_channel=drop leaves it out, and --set data.fourth_channel=alpha takes "
                "it as that"
            )
        if picture.format != "PNG" or picture.info:
            ImageOps.exif_transpose(picture, in_place=True)
        if is_deep or picture.mode == "F":
            picture = in_eight_bits(picture, bits)
        if are_bands(shape[0]) or fourth_channel == "band":
            channels = 3 if picture.mode in ("P", "CMYK") else len(picture.getbands())
            require_channels(channels, shape[0], fourth_channel)
        if are_bands(shape[0]):
            return StoredValues(np.asarray(picture))
        return fitted(picture, shape, resize, fourth_channel)


def has_transparency(path: Picture) -> bool:
    """Tells whether the last of a picture's four channels looks like transparency."""
    with opened(path, 4) as (picture, layout):
        if picture is not None:
            return _is_transparent(picture)
        assert layout
        if layout.needs_codec or not (layout.has_alpha or layout.is_picture):
            return False
        fourth = np.ma.filled(layout.values()[..., 3], 0)
    opaque = np.iinfo(fourth.dtype).max if fourth.dtype.kind in "iu" else 1
    return _is_alpha(fourth, opaque, 0.5)


def has_few_colours(path: Picture) -> bool:
    """Tells whether a handful of colours make up most of a picture, as in a segmentation mask."""
    with opened(path) as (picture, _):
        if picture is None:
            return False
        small = picture.convert("RGB").resize((64, 64), Image.Resampling.NEAREST)
    counts = sorted(count for count, _ in small.getcolors(64 * 64) or ())
    return sum(counts[-8:]) > 0.8 * 64 * 64


def jpeg_draft_size(shape: Shape) -> tuple[int, int]:
    """Returns the least size that a large JPEG is decoded at, before it is resized."""
    return (side := 2 * max(shape[1:])), side


def read_each(
    read: Callable[[Picture], Answer], paths: Sequence[Picture]
) -> Iterator[Answer | UnreadablePicture]:
    """Applies `read` to the pictures in order, on every core, never far ahead of the caller."""

    def read_chunk(chunk: Iterable[Picture]) -> list[Answer | UnreadablePicture]:
        with _pillow_settings():
            return [_or_reason(read, path) for path in chunk]

    # A failed download is raised from here, so that it never counts as an unreadable picture.
    download_originals(paths)
    threads = usable_cores() if _are_large(paths) else 1
    chunks = (paths[first : first + _CHUNK_FILES] for first in range(0, len(paths), _CHUNK_FILES))
    if threads == 1:
        yield from chain.from_iterable(map(read_chunk, chunks))
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead = deque(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 1))
            yield from ahead.popleft().result()


def read_one(read: Callable[[Picture], Answer], picture: Picture) -> Answer | UnreadablePicture:
    """Applies `read` to one local picture, in this thread."""
    with _pillow_settings():
        return _or_reason(read, picture)


@contextmanager
def _pillow_settings() -> Iterator[None]:
    """Sets Pillow's size limit and silences its warnings, for as long as any thread is reading.

    Both belong to the whole process, so the last thread to leave puts back what the user had.
    """
    with _settings_lock:
        if not _reading_threads:
            _user_settings.enter_context(warnings.catch_warnings(action="ignore"))
            _user_settings.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
            Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its limit.
        _reading_threads.add(threading.get_ident())
    try:
        yield
    finally:
        with _settings_lock:
            _reading_threads.remove(threading.get_ident())
            if not _reading_threads:
                _user_settings.close()


def _are_large(paths: Sequence[Picture]) -> bool:
    return any(_file_size(each) > SMALL_FILE_BYTES for each in paths[:: max(1, len(paths) // 16)])


def _file_size(picture: Picture) -> int:
    if isinstance(picture, str):
        return Path(picture).stat().st_size if Path(picture).is_file() else 0
    if isinstance(picture, bytes):
        return len(picture)
    return picture.size if isinstance(picture, PackedPicture) else 0


def _or_reason(read: Callable[[Picture], Answer], path: Picture) -> Answer | UnreadablePicture:
    try:
        return read(path)
    except UnidentifiedImageError:
        if isinstance(path, str) and path.lower().endswith(tuple(_UNREADABLE.split())):
            return UnreadablePicture("this format cannot be read; convert it to JPEG or PNG")
        return UnreadablePicture("not a picture" if _file_size(path) else "the file is empty")
    except Image.DecompressionBombError:
        return UnreadablePicture(f"it has more than {MAX_PIXELS:,} pixels")
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        return UnreadablePicture(
            getattr(error, "strerror", None) or str(error) or type(error).__name__
        )


def _is_deep(picture: Image.Image) -> bool:
    """Pillow gives deep colour an 8-bit mode, so only the decoder's own arguments show it."""
    if picture.mode.startswith("RGB") and picture.format in ("PNG", "TIFF"):
        return any(_DEEP_COLOUR.search(str(tile.args)) for tile in getattr(picture, "tile", ()))
    return picture.mode.startswith("I")


def _is_transparent(picture: Image.Image) -> bool:
    """Four bands usually come as TIFF. In other formats, the evidence must be stronger."""
    alpha = np.asarray(picture.getchannel("A"))
    return _is_alpha(alpha, 255, 0.5 if picture.format == "TIFF" else 0.05)


def _is_alpha(channel: NDArray[Any], opaque: float, least: float) -> bool:
    return bool(channel.min() == channel.max()) or looks_like_alpha(channel, opaque, least)
