"""Turns what a source holds into pixels of one shape, an image at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median

import numpy as np

from orchestrator.data.images import Part, Pixels
from orchestrator.data.pictures import Header, Unreadable, read_each, read_header, read_picture
from orchestrator.data.values import to_pixels, value_range
from orchestrator.runs.records.base import Shape
from orchestrator.spec.data import DataSpec

OnProgress = Callable[[str, int, int], None]
"""Takes what is being done, how many images are done, and how many there are."""

# Pictures of one size are left alone up to this much above the side that is aimed at.
_TOLERATED = 8 / 7


def quietly(task: str, done: int, total: int) -> None:
    """Shows no progress."""


def survey(parts: Sequence[Part], on_progress: OnProgress = quietly) -> Counter[Header]:
    """How many images there are of each size. Only the pictures' headers are read."""
    headers: Counter[Header] = Counter()
    paths = [path for part in parts if isinstance(part.images, list) for path in part.images]
    for done, header in enumerate(read_each(read_header, paths), start=1):
        on_progress("Looking at pictures", done, len(paths))
        if isinstance(header, Header):
            headers[header] += 1
    for part in parts:
        if not isinstance(part.images, list):
            count, height, width, channels = part.images.shape
            headers[Header(height, width, channels == 1)] += count
    return headers


def choose_shape(headers: Counter[Header], data: DataSpec, largest_side: int) -> Shape:
    """The typical size, shrunk to the area of a square of `largest_side`."""
    channels = data.channels or (1 if all(header.is_grey for header in headers) else 3)
    if data.sides:
        return channels, *data.sides
    sizes = {(header.height, header.width) for header in headers}
    areas = (header.height * header.width for header in headers.elements())
    side = math.sqrt(median(areas)) if headers else 1
    if len(sizes) != 1:
        return channels, *[min(round(side), largest_side)] * 2
    shrink = largest_side / side if side > largest_side * _TOLERATED else 1
    return channels, *(max(1, round(each * shrink)) for each in sizes.pop())


def decode(
    parts: Sequence[Part],
    shape: Shape,
    data: DataSpec,
) -> Iterator[Pixels | Unreadable]:
    """Blocks of images in the parts' order. Each picture that cannot be read gives its reason."""
    arrays = [part.images for part in parts if not isinstance(part.images, list)]
    stated = [0, 255] if data.is_built_in else data.pixel_range
    span = value_range(arrays, stated, "the data") if arrays else (0, 255)
    read = partial(read_picture, shape=shape, resize=data.resize, bits=data.bits)
    for part in parts:
        if not isinstance(part.images, list):
            yield from to_pixels(part.images, span, shape, data.resize)
            continue
        for picture in read_each(read, part.images):
            yield picture if isinstance(picture, Unreadable) else picture[np.newaxis]
