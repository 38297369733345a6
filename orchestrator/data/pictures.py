"""Decodes picture files to pixels. Training and prediction both come through here."""

import os
import re
import threading
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orchestrator.data.images import Pixels
from orchestrator.spec.data import FourthChannel, Resize
from orchestrator.spec.model import Shape

MAX_PIXELS = 250_000_000
_READABLE = ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .jp2 .tga"
# These are pictures too, so they are named as unreadable and not passed over as clutter.
_UNREADABLE = ".heic .heif .jxl .dcm .dng .cr2 .nef .arw"
_SUFFIXES = (*_READABLE.split(), *_UNREADABLE.split())
# Not EPS and the like, which Pillow hands to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")
_GREY_MODES = ("1", "L", "LA", "F")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000", "GIF")
_DEEP_COLOUR = re.compile(r";16[BLN]\b")
# A 16-bit picture that stays below this may just as well use 14 bits or fewer.
SURELY_16_BITS = 2**14
_TURNED = (5, 6, 7, 8)
_FILTER = Image.Resampling.BILINEAR
# Below this, a picture is mostly Python's work, and threads only fight over the interpreter.
_THREADED_BYTES = 6_000
_CHUNK_FILES = 32
_settings_lock, _user_settings = threading.Lock(), ExitStack()
_reading_threads: set[int] = set()


class PackedPicture(NamedTuple):
    """Locates a picture's bytes inside a larger file, such as a tar shard."""

    file: str
    offset: int
    size: int

    def read(self) -> bytes:
        """Returns the bytes that the picture's own file would have."""
        with Path(self.file).open("rb", buffering=0) as opened:
            return os.pread(opened.fileno(), self.size, self.offset)


Answer = TypeVar("Answer")
Picture = str | PackedPicture | Image.Image
"""A file's path, a part of a file or, from Python, an image that is open already."""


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


def is_picture(name: str) -> bool:
    """Tells by its ending whether a file is meant to be a picture."""
    return name.lower().endswith(_SUFFIXES)


def file_checksum(path: str | PackedPicture) -> int:
    """Returns a file's CRC-32, or -1 if it cannot be read, which decoding goes on to report."""
    try:
        return zlib.crc32(_content(path) or Path(str(path)).read_bytes())
    except OSError:
        return -1


def read_header(path: Picture) -> ImageHeader:
    """Reads a picture's size and kind without decoding its pixels."""
    with _opened(path) as picture:
        # PNG would decode its pixels to look for EXIF data after them.
        is_turned = (
            "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation) in _TURNED
        )
        width, height = picture.size[::-1] if is_turned else picture.size
        is_grey = picture.mode in _GREY_MODES or picture.mode.startswith("I")
        is_lossy = picture.format in _LOSSY_FORMATS or picture.mode == "P"
        return ImageHeader(height, width, is_grey, _is_deep(picture), is_lossy)


def read_picture(
    path: Picture,
    shape: Shape,
    resize: Resize,
    bits: int | None = None,
    fourth_channel: FourthChannel | None = None,
) -> Pixels:
    """Decodes a picture. Without `bits` or `fourth_channel`, one that needs them is refused."""
    with _opened(path) as picture:
        is_deep = _is_deep(picture)
        picture.draft(None, jpeg_draft_size(shape))
        picture.load()
        if picture.mode == "RGBA" and not fourth_channel:
            _require_transparency(picture)
        if picture.format != "PNG" or picture.info:
            ImageOps.exif_transpose(picture, in_place=True)
        if is_deep or picture.mode == "F":
            picture = _in_eight_bits(picture, bits)
        return fitted(picture, shape, resize, fourth_channel)


def has_few_colours(path: Picture) -> bool:
    """Tells whether a handful of colours make up most of a picture, as in a segmentation mask."""
    with _opened(path) as picture:
        small = picture.convert("RGB").resize((64, 64), Image.Resampling.NEAREST)
    counts = sorted(count for count, _ in small.getcolors(64 * 64) or ())
    return sum(counts[-8:]) > 0.8 * 64 * 64


def jpeg_draft_size(shape: Shape) -> tuple[int, int]:
    """Returns the least size that a large JPEG is decoded at, before it is resized."""
    return (side := 2 * max(shape[1:])), side


def fitted(
    picture: Image.Image, shape: Shape, resize: Resize, fourth_channel: FourthChannel | None = None
) -> Pixels:
    """Converts and resizes a picture to `shape`, and returns it as (height, width, channel)."""
    channels, height, width = shape
    if fourth_channel != "drop" or picture.mode != "RGBA":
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
) -> Iterator[Answer | UnreadablePicture]:
    """Applies `read` to the pictures in order, on every core, never far ahead of the caller."""

    def read_chunk(chunk: Iterable[Picture]) -> list[Answer | UnreadablePicture]:
        with _pillow_settings():
            return [_or_reason(read, path) for path in chunk]

    threads = (os.cpu_count() or 1) if _are_large(paths) else 1
    chunks = (paths[first : first + _CHUNK_FILES] for first in range(0, len(paths), _CHUNK_FILES))
    if threads == 1:
        yield from chain.from_iterable(map(read_chunk, chunks))
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead = deque(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(read_chunk, chunk) for chunk in islice(chunks, 1))
            yield from ahead.popleft().result()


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
    return any(_file_size(each) > _THREADED_BYTES for each in paths[:: max(1, len(paths) // 16)])


def _file_size(picture: Picture) -> int:
    if isinstance(picture, str):
        return Path(picture).stat().st_size if Path(picture).is_file() else 0
    return picture.size if isinstance(picture, PackedPicture) else 0


def _or_reason(read: Callable[[Picture], Answer], path: Picture) -> Answer | UnreadablePicture:
    try:
        return read(path)
    except UnidentifiedImageError:
        if str(path).lower().endswith(tuple(_UNREADABLE.split())):
            return UnreadablePicture("this format cannot be read; convert it to JPEG or PNG")
        return UnreadablePicture("not a picture" if _file_size(path) else "the file is empty")
    except Image.DecompressionBombError:
        return UnreadablePicture(f"it has more than {MAX_PIXELS:,} pixels")
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        return UnreadablePicture(
            getattr(error, "strerror", None) or str(error) or type(error).__name__
        )


@contextmanager
def _opened(path: Picture) -> Iterator[Image.Image]:
    if isinstance(path, Image.Image):
        yield ImageOps.exif_transpose(path)
        return
    content = _content(path)
    with Image.open(
        str(path) if content is None else BytesIO(content), formats=_FORMATS
    ) as picture:
        yield picture


def _content(path: str | PackedPicture) -> bytes | None:
    """Returns None for a large file of its own. For a small one, `open` would be a large cost."""
    if isinstance(path, PackedPicture):
        return path.read()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        return os.read(descriptor, size) if 0 < size <= _THREADED_BYTES else None
    finally:
        os.close(descriptor)


def _is_deep(picture: Image.Image) -> bool:
    """Pillow gives deep colour an 8-bit mode, so only the decoder's own arguments show it."""
    if picture.mode.startswith("RGB") and picture.format in ("PNG", "TIFF"):
        return any(_DEEP_COLOUR.search(str(tile.args)) for tile in getattr(picture, "tile", ()))
    return picture.mode.startswith("I")


def _in_eight_bits(picture: Image.Image, bits: int | None) -> Image.Image:
    """Pillow's own conversion would clip 16 bits, and so turn nearly everything white."""
    values, is_colour = np.asarray(picture), picture.mode.startswith("RGB")
    peak = int(values[..., :3].max()) << 8 if is_colour else values.max()
    if bits is None and picture.mode != "F" and 0 < peak < SURELY_16_BITS:
        raise ValueError(
            f"it has 16 bits, but its values reach only {peak:,}; say how many it uses, as in "
            f"--set data.bits={bits_for(int(peak))} or --set data.bits=16"
        )
    if is_colour:
        if bits not in (None, 16):
            raise ValueError("only the upper 8 bits of 16-bit colour can be read; convert it")
        return picture
    top = 1 if picture.mode == "F" else 2 ** (bits or 16) - 1
    if not (values.min() >= 0 and peak <= top):
        raise ValueError(f"its values lie outside 0 to {top}")
    return Image.fromarray((values * (255 / top)).round().astype(np.uint8))


def bits_for(peak: int) -> int:
    """Returns the lowest of the usual bit depths that holds this value."""
    return next(bits for bits in (8, 10, 12, 14, 16) if peak < 2**bits)


def _require_transparency(picture: Image.Image) -> None:
    """Four bands usually come as TIFF. In other formats, the evidence must be stronger."""
    counts, least = picture.getchannel("A").histogram(), 0.5 if picture.format == "TIFF" else 0.05
    is_constant = max(counts[1:]) == sum(counts)
    if not is_constant and counts[0] + counts[255] < least * sum(counts):
        raise ValueError(
            "its fourth channel does not look like transparency; --set data.fourth_channel=drop "
            "leaves it out, and --set data.fourth_channel=alpha takes it as that"
        )


def _flattened(picture: Image.Image) -> Image.Image:
    """Lays a transparent picture on white, or on black if nothing would be left to see."""
    if not picture.has_transparency_data:
        return picture
    layer = picture.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    if flat.convert("L").getextrema() == (255, 255):
        return Image.alpha_composite(Image.new("RGBA", layer.size, "black"), layer)
    return flat
