"""From arrays as people store them to pixels and class names."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from orchestrator.data.images import Pixels
from orchestrator.data.pictures import fitted
from orchestrator.errors import InputError
from orchestrator.runs.records.base import Shape, format_shape
from orchestrator.spec.data import Resize

Values = NDArray[Any]
_CHANNELS = (1, 3, 4)
_SLACK = 1e-3
# Fractions that reach a little past 1 may be stretched 0..1, or very dark 0..255.
_SURELY_BYTES = 32
_BLOCK_VALUES = 1 << 22


def as_images(values: Values, size: tuple[int, int] | None, what: str) -> Values:
    """As (image, height, width, channel). `size` tells how flat rows are folded."""
    if values.dtype.kind not in "biuf" or not 2 <= values.ndim <= 4 or not values.size:
        raise InputError(
            f"{what} holds no images: it is {format_shape(values.shape)} of {values.dtype}"
        )
    if values.ndim == 2:
        height, width, channels = _folded(values.shape[1], size, what)
        interleaved = values.reshape(-1, height, width, channels)
        in_planes = values.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        return min(interleaved, in_planes, key=_roughness)
    if values.ndim == 3:
        return values[..., np.newaxis]
    is_first, is_last = values.shape[1] in _CHANNELS, values.shape[3] in _CHANNELS
    if is_first == is_last:
        raise InputError(
            f"{what} is {format_shape(values.shape)}; either its second or its last axis must "
            f"have 1, 3 or 4 channels"
        )
    return values.transpose(0, 2, 3, 1) if is_first else values


def value_range(
    arrays: Sequence[Values], stated: Sequence[float] | None, what: str
) -> tuple[float, float]:
    """The values of black and white, the same for all splits."""
    low, high = float(np.min([a.min() for a in arrays])), float(np.max([a.max() for a in arrays]))
    if not math.isfinite(low + high):
        raise InputError(f"{what} has pixels that are NaN or infinite")
    found = f"{what} has pixels from {low:g} to {high:g}"
    if stated:
        margin = _SLACK * (stated[1] - stated[0])
        if low < stated[0] - margin or high > stated[1] + margin:
            raise InputError(f"{found}, outside data.pixel_range")
        return stated[0], stated[1]
    if low >= -_SLACK and high <= 1 + _SLACK:
        return 0, 1
    if low >= 0 and high <= 255 + _SLACK and (high > _SURELY_BYTES or all(map(_is_whole, arrays))):
        return 0, 255
    raise InputError(
        f"{found}, which is neither 0 to 1 nor clearly 0 to 255; give the values of black and "
        f"white, as in data.pixel_range: [{math.floor(low)}, {math.ceil(high)}]"
    )


def to_pixels(
    images: Values, span: tuple[float, float], shape: Shape, resize: Resize
) -> Iterator[Pixels]:
    """In blocks of images, each fitted to `shape` as a picture file would be."""
    (black, white), step = span, max(1, _BLOCK_VALUES // images[0].size)
    for start in range(0, len(images), step):
        block = images[start : start + step]
        if block.dtype != np.uint8 or span != (0, 255):
            scaled = (block.astype(np.float32) - black) * (255 / (white - black))
            block = scaled.round().clip(0, 255).astype(np.uint8)
        if block.shape[1:] == (*shape[1:], shape[0]):
            yield block
            continue
        for image in block:
            picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
            yield fitted(picture, shape, resize)[np.newaxis]


def as_labels(values: Values, class_names: Sequence[str] | None, what: str) -> list[str]:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and values.dtype.kind in "biuf":
        if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise InputError(f"{what} is not one-hot; each image needs exactly one class")
        values = values.argmax(axis=1)
    if values.ndim != 1:
        raise InputError(f"{what} is {format_shape(values.shape)}, not one label an image")
    if values.dtype.kind in "SU":
        return as_text(values)
    if not _is_whole(values):
        raise InputError(f"{what} has labels that are not whole numbers or text")
    numbers: list[int] = values.astype(np.int64).tolist()
    if class_names is None:
        return list(map(str, numbers))
    if min(numbers) < 0 or max(numbers) >= len(class_names):
        raise InputError(f"{what}: some labels lie outside its {len(class_names)} classes")
    return [class_names[number] for number in numbers]


def as_text(values: Values) -> list[str]:
    each = values.ravel().tolist()
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in each
    ]


def _roughness(images: Values) -> float:
    """Colours that are unfolded in the wrong order make neighbours differ."""
    sample = images[:256].astype(np.float32)
    return sum(float(np.abs(np.diff(sample, axis=axis)).sum()) for axis in (1, 2))


def _is_whole(values: Values) -> bool:
    return values.dtype.kind != "f" or bool((values % 1 == 0).all())


def _folded(count: int, size: tuple[int, int] | None, what: str) -> Shape:
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        for height, width in filter(None, (size, (side, side))):
            if height * width * channels == count:
                return height, width, channels
    raise InputError(
        f"{what} has {count:,} values an image, which is no square; set data.size: [height, width]"
    )
