"""Turns what a source holds into pixels of one shape, an image at a time."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from orchestrator.data.bands import count_bands, later_ranges, with_band_scale
from orchestrator.data.conversion import SURELY_16_BITS, are_bands, bits_for, require_channels
from orchestrator.data.images import SPLITS, Indices, Pixels, SourceContents, SourcePart
from orchestrator.data.picture_files import Picture
from orchestrator.data.pictures import (
    ImageHeader,
    StoredValues,
    UnreadablePicture,
    read_each,
    read_header,
    read_picture,
)
from orchestrator.data.values import (
    Values,
    later_range,
    require_transparency,
    to_pixels,
    training_range,
)
from orchestrator.errors import InputError, SpecError, one_line
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec
from orchestrator.spec.model import Shape

OnProgress = Callable[[str, int, int], None]
"""Takes what is being done, how many images are done, and how many there are."""

# Pictures of one size are left alone up to this much above the side that is aimed at.
TOLERATED_EXCESS = 8 / 7
_NEARLY_BLACK = 16
_LEAST_COMPARED, _SAMPLE = 4, 200


def quietly(task: str, done: int, total: int) -> None:
    """Shows no progress."""


def survey(
    parts: Sequence[SourcePart], on_progress: OnProgress = quietly
) -> list[ImageHeader | UnreadablePicture]:
    """Tells how each image is stored. Only the pictures' headers are read."""
    headers: list[ImageHeader | UnreadablePicture] = []
    total = sum(len(part.names) for part in parts)
    for part in parts:
        if not isinstance(part.images, list):
            count, height, width, channels = part.images.shape
            bands = channels if are_bands(channels) else None
            headers += [ImageHeader(height, width, channels == 1, bands=bands)] * count
            continue
        for header in read_each(read_header, part.images):
            headers.append(header)
            on_progress("Looking at pictures", len(headers), total)
    return headers


def plan_decoding(
    contents: SourceContents,
    headers: Sequence[ImageHeader | UnreadablePicture],
    data: DataSpec,
    largest_side: int,
) -> tuple[Shape, ReadOptions]:
    """Decides the shape of the training data, and what its pixel values mean."""
    if not (readable := [each for each in headers if isinstance(each, ImageHeader)]):
        names = [name for part in contents.parts for name in part.names]
        reasons = [each.reason for each in headers if isinstance(each, UnreadablePicture)]
        raise unreadable_error(list(zip(names, reasons, strict=True)), len(names), data)
    bands = count_bands(contents.parts, headers, data)
    shape = _choose_shape(readable, bands, data, largest_side)
    fourth_channel = "band" if bands == 4 else data.fourth_channel
    reading = contents.reading.updated(channels=bands, fourth_channel=fourth_channel)
    if data.bits or (not bands and any(header.is_deep for header in readable)):
        reading = reading.updated(bits=data.bits or 16)
    train = next(part for part in contents.parts if part.split == "train")
    if bands or any(header.is_array for header in readable):
        reading = with_band_scale(reading, train, shape, data, _name_of(train))
    elif not isinstance(train.images, list):
        stated = [0, 255] if data.is_built_in else data.pixel_range
        span = training_range(train.images, stated, _name_of(train))
        reading = reading.updated(pixel_range=span, dtype=train.images.dtype.name)
    elif data.pixel_range and data.source != "csv":
        raise SpecError("data.pixel_range", "is for arrays and bands; pictures have data.bits")
    return shape, reading


def decode(
    parts: Sequence[SourcePart], shape: Shape, data: DataSpec, reading: ReadOptions
) -> Iterator[Pixels | UnreadablePicture]:
    """Yields blocks of images in the parts' order, or the reason why a picture cannot be read.

    `reading` has the decisions about the training data. What `data` states goes before them.
    """
    data = _with_fourth_channel(data, shape, reading)
    read = picture_reader(shape, data, reading)
    for part in parts:
        if isinstance(part.images, list):
            yield from read_each(read, part.images)
        else:
            yield from _decode_array(part.images, shape, data, reading, _name_of(part))


def picture_reader(
    shape: Shape, data: DataSpec, reading: ReadOptions
) -> Callable[[Picture], Pixels]:
    """Returns the function with which `decode` turns one picture into a block of one image."""
    data, bits = _with_fourth_channel(data, shape, reading), data.bits or reading.bits

    def read(path: Picture) -> Pixels:
        picture = read_picture(path, shape, data.resize, bits, data.fourth_channel)
        if isinstance(picture, StoredValues):
            return next(_decode_array(picture.values[np.newaxis], shape, data, reading, "it"))
        return picture[np.newaxis]

    return read


def _with_fourth_channel(data: DataSpec, shape: Shape, reading: ReadOptions) -> DataSpec:
    fourth_channel = "band" if shape[0] == 4 else data.fourth_channel or reading.fourth_channel
    return data.model_copy(update={"fourth_channel": fourth_channel})


def _decode_array(
    images: Values, shape: Shape, data: DataSpec, reading: ReadOptions, what: str
) -> Iterator[Pixels]:
    require_channels(images.shape[3], shape[0], data.fourth_channel, what)
    if data.pixel_range:
        spans = [training_range(images, data.pixel_range, what)]
    elif data.bits and images.dtype != np.uint8 and (reading.channels or reading.band_ranges):
        spans = [training_range(images, (0, 2**data.bits - 1), what)]
    elif reading.band_ranges:
        spans = later_ranges(images, data, reading, what)
    else:
        spans = [later_range(images, reading, what)]
    if not data.fourth_channel:
        require_transparency(images, spans[-1], what)
    return to_pixels(images, spans, shape, data)


def write_pixels(
    file: Path,
    blocks: Iterator[Pixels | UnreadablePicture],
    total: int,
    on_progress: OnProgress = quietly,
) -> tuple[Indices, dict[int, str]]:
    """Returns the positions of the images that were written, and why each other one was not."""
    unreadable, done = {}, 0
    with file.open("wb") as opened:
        for block in blocks:
            if isinstance(block, UnreadablePicture):
                unreadable[done], done = block.reason, done + 1
                continue
            opened.write(np.ascontiguousarray(block).data)
            on_progress("Decoding", done := done + len(block), total)
    return np.delete(np.arange(total), list(unreadable)), unreadable


def map_pixels(file: Path, count: int, shape: Shape) -> Pixels:
    """Maps the file read-only, so that the system can drop its pages whenever memory is short."""
    return np.memmap(file, np.uint8, "r", shape=(count, *shape[1:], shape[0]))


def require_all_bits(pixels: Pixels, headers: Sequence[ImageHeader], splits: Indices) -> None:
    """Refuses 16-bit pictures that seem to use fewer bits, as they would come out too dark."""
    is_deep = np.array([header.is_deep for header in headers])
    # Beside 8-bit pictures, even 14 bits would give the same scene another brightness.
    darkest = _NEARLY_BLACK if is_deep.all() else SURELY_16_BITS >> 8
    for split in np.unique(splits[is_deep]):
        peak = max(int(pixels[row].max()) for row in np.flatnonzero(is_deep & (splits == split)))
        if peak <= darkest:
            raise SpecError(
                "data.bits",
                "as 16-bit pictures these are nearly black; say how many bits they use, such as "
                f"{bits_for(peak * 256 - 1)}, or 16 if they are just dark",
            )


def require_one_range(pixels: Pixels, splits: Indices, what: str) -> None:
    """Refuses a split that is far darker than another, as it was surely stored in another range."""
    peaks = {
        name: int(pixels[rows[:: math.ceil(len(rows) / _SAMPLE)]].max())
        for index, name in enumerate(SPLITS)
        if len(rows := np.flatnonzero(splits == index)) >= _LEAST_COMPARED
    }
    if peaks and 3 * min(peaks.values()) < max(peaks.values()):
        found = " and ".join(f"{peak} in {name}" for name, peak in peaks.items())
        raise InputError(
            f"{what}: of 255, the brightest pixels are {found}. Store the splits alike or, if one "
            f"is just dark, state data.bits or data.pixel_range"
        )


def unreadable_error(problems: Sequence[Sequence[str]], total: int, data: DataSpec) -> InputError:
    """Builds the error for `problems`, which has each picture's name and reason."""
    if len(problems) == total:
        name, reason = problems[0]
        hint = "; data.picture_folder says where a CSV's pictures are" * (reason == os.strerror(2))
        return InputError(
            f"none of the {total:,} pictures of {data.path} can be read, such as {name}: "
            f"{reason}{hint}"
        )
    lines = "".join("\n  " + one_line(f"{name}: {reason}") for name, reason in problems)
    return InputError(
        f"{len(problems):,} of the {total:,} pictures of {data.path} cannot be read:{lines}\n"
        f"Mend or remove them, or set data.skip_unreadable: true."
    )


def _choose_shape(
    headers: Sequence[ImageHeader], bands: int | None, data: DataSpec, largest_side: int
) -> Shape:
    """Takes the typical size, and shrinks it to the area of a square of `largest_side`."""
    kinds = set(headers)
    channels = bands or data.channels or (1 if all(header.is_grey for header in kinds) else 3)
    if data.sides:
        return channels, *data.sides
    sizes = {(header.height, header.width) for header in kinds}
    side = math.sqrt(median(header.height * header.width for header in headers))
    if len(sizes) != 1:
        return channels, *[min(round(side), largest_side)] * 2
    shrink = largest_side / side if side > largest_side * TOLERATED_EXCESS else 1
    return channels, *(max(1, round(each * shrink)) for each in sizes.pop())


def _name_of(array: SourcePart) -> str:
    """Its images are named like data.npz:x_test[0] or pixels.csv:2."""
    name = array.names[0]
    return name.removesuffix("[0]") if name.endswith("[0]") else name.rpartition(":")[0]
