"""Opens a picture's file with the library that reads its format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from orchestrator.data import cut_jpeg, tiff
from orchestrator.data.conversion import are_bands

MAX_PIXELS = 250_000_000
SMALL_FILE_BYTES = 6_000
"""Reading a smaller picture is mostly Python's work, which threads cannot speed up."""
# Not EPS and the like, which Pillow hands to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")


class PackedPicture(NamedTuple):
    """Locates a picture's bytes inside a larger file, such as a tar shard."""

    file: str
    offset: int
    size: int

    def read(self) -> bytes:
        """Returns the bytes that the picture's own file would have."""
        with Path(self.file).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.offset)


Picture = str | PackedPicture | bytes | Image.Image
"""A file's path, a part of a file, a file's content, or a Pillow image that is open already."""


@contextmanager
def opened(
    path: Picture, channels: int | None = None
) -> Iterator[tuple[Image.Image | None, tiff.Tiff | None]]:
    """Yields the picture if Pillow can read the wanted `channels` of it, and a TIFF's layout."""
    if isinstance(path, Image.Image):
        yield ImageOps.exif_transpose(path), None
        return
    with binary_file(path) as file:
        start, layout = file.read(8), None
        file.seek(0)
        if start.startswith(tiff.SIGNATURES):
            layout = tiff.Tiff(file, channels if are_bands(channels) else None)
            # Pillow gives only 8 bits of each channel, but it knows more kinds of compression.
            suits_pillow = not are_bands(channels) or (layout.has_alpha and layout.needs_codec)
            if not (layout.is_picture and suits_pillow):
                _require_size(layout.size // 4)  # Pillow keeps four values for each pixel.
                yield None, layout
                return
        try:
            picture: Image.Image = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            if not start.endswith(b"ftyp"):
                raise
            picture = _open_heif(file)
        with picture:
            yield picture, layout


def _open_heif(file: IO[bytes]) -> Image.Image:
    """The plug-in is not registered, as that would change Pillow for the user's whole process."""
    from pi_heif import HeifImageFile

    file.seek(0)
    picture: Image.Image = HeifImageFile(file)
    _require_size(picture.width * picture.height)
    return picture


def _require_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


def loaded(picture: Image.Image, path: Picture, least_size: tuple[int, int]) -> Image.Image:
    """Decodes the pixels, also those of a JPEG that lacks only its end."""
    is_jpeg = picture.format in ("JPEG", "MPO")
    picture.draft(None, least_size)
    # If the user's process has this switch on, Pillow would not report what is missing.
    if not (is_jpeg and ImageFile.LOAD_TRUNCATED_IMAGES):
        try:
            picture.load()
            return picture
        except OSError as error:
            if not (is_jpeg and "truncated" in str(error)):
                raise
    assert not isinstance(path, Image.Image)  # Its copy has no format.
    with binary_file(path) as file:
        content = file.read()
    if not content.endswith(cut_jpeg.END_MARKER):
        content = cut_jpeg.completed(content)
    picture = Image.open(BytesIO(content), formats=["JPEG"])
    picture.draft(None, least_size)
    picture.load()
    return picture


def binary_file(path: str | PackedPicture | bytes) -> IO[bytes]:
    """Opens the bytes of a picture, wherever they are."""
    content = _content(path)
    return Path(str(path)).open("rb") if content is None else BytesIO(content)


def _content(path: str | PackedPicture | bytes) -> bytes | None:
    """Returns None for a large file of its own. For a small one, `open` would be a large cost."""
    if isinstance(path, PackedPicture | bytes):
        return path if isinstance(path, bytes) else path.read()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        return os.read(descriptor, size) if 0 < size <= SMALL_FILE_BYTES else None
    finally:
        os.close(descriptor)
