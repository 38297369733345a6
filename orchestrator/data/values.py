"""Turns arrays, as people store them, into pixels and labels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.conversion import are_bands, fitted_array, looks_like_alpha
from orchestrator.data.images import Pixels, TrainingReadOptions
from orchestrator.errors import AmbiguousError, InputError
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import MAX_CHANNELS, DataSpec, PixelOrder
from orchestrator.spec.model import Shape

Values = NDArray[Any]
Range = tuple[float, float]
UNIT: Range = (0, 1)
BYTES: Range = (0, 255)

_CHANNELS = (1, 3, 4)
_SLACK = 1e-3
# Fractions that reach a little past 1 may be stretched 0..1, or very dark 0..255.
_SURELY_BYTES = 32
# Training data may have this share of images that are black by nature, or that unfold either way.
_ODD_IMAGES = 0.1
_SMOOTHER = 0.95
_SAMPLE = 256
_BLOCK_VALUES = 1 << 22


def as_images(
    values: Values, data: DataSpec, what: str, earlier: TrainingReadOptions | None = None
) -> tuple[Values, PixelOrder | None]:
    """Returns (image, height, width, channel), and the colours' order if the rows were flat."""
    if values.dtype.kind not in "biuf" or not 2 <= values.ndim <= 4 or not values.size:
        raise InputError(
            f"{what} holds no images: it is {format_shape(values.shape)} of {values.dtype}"
        )
    channels = data.channels or (earlier.reading.channels if earlier else None)
    if values.ndim == 2:
        return _unfolded(values, channels, data, what, earlier)
    if values.ndim == 3:
        return values[..., np.newaxis], None
    is_first = _has_channels_first(values.shape, channels, what)
    return values.transpose(0, 2, 3, 1) if is_first else values, None


def training_range(images: Values, stated: Sequence[float] | None, what: str) -> Range:
    """Works out the values of black and white from the training images."""
    low, high, found = extremes(images, what)
    if stated:
        return _containing((stated[0], stated[1]), low, high, found)
    if low >= -_SLACK and high <= 1 + _SLACK:
        return UNIT
    _require_bytes(images, low, high, found)
    if images.dtype.kind == "f" and _share_within_unit(images) > _ODD_IMAGES:
        raise _mixed_ranges(found)
    return BYTES


def later_range(images: Values, trained: ReadOptions, what: str) -> Range:
    """Works out the values of black and white in a test split, or in new images.

    The dtype and the training data decide how an image is read. The other images of the array can
    lead to a refusal, but never to another answer for it.
    """
    low, high, found = extremes(images, what)
    usual, is_float = trained.pixel_range, images.dtype.kind == "f"
    is_alike = trained.dtype is not None and (np.dtype(trained.dtype).kind == "f") == is_float
    is_within_unit = low >= -_SLACK and high <= 1 + _SLACK
    # This is how an image that goes only up to 1 is read.
    span = usual if usual and is_alike else UNIT if images.dtype.kind in "fb" else BYTES
    if usual and usual not in (UNIT, BYTES):
        is_picture = images.dtype == np.uint8 and trained.dtype != "uint8"
        span = _containing(BYTES if is_picture else usual, low, high, found)
    elif is_alike and usual == BYTES:
        _containing(BYTES, low, high, found)
    elif not is_within_unit:
        _require_bytes(images, low, high, found)
        if span == UNIT and _share_within_unit(images):
            raise _mixed_ranges(found)
        span = BYTES
    if span[1] > _SURELY_BYTES and is_within_unit and not is_whole(images):
        raise InputError(
            f"{found}, but the training images go from {span[0]:g} to {span[1]:g}. Store both "
            f"alike or, for predict and evaluate, add --set 'data.pixel_range=[0, 1]'"
        )
    return span


def sample_of(images: Values) -> Values:
    """Returns a few hundred images, from all over the array."""
    return images[:: math.ceil(len(images) / _SAMPLE)]


def require_transparency(images: Values, span: Range, what: str) -> None:
    """Refuses a fourth channel that is more likely a band, such as infrared, than alpha."""
    if images.shape[3] != 4:
        return
    fourth = sample_of(images)[..., 3]
    if not (looks_like_alpha(fourth, span[1]) and fourth.any()):
        raise AmbiguousError.between(
            f"{what} has a fourth channel that does not look like transparency.",
            {
                "uses the first three as RGB": ["data.fourth_channel=drop"],
                "takes it as transparency": ["data.fourth_channel=alpha"],
            },
        )


def to_pixels(
    images: Values, spans: Sequence[Range], shape: Shape, data: DataSpec
) -> Iterator[Pixels]:
    """Yields blocks of uint8 images, each fitted to `shape` as a picture file would be.

    `spans` has black and white for each channel, or once for all. Masked values become black.
    """
    black, white = np.array(spans, np.float64).T
    offset, factor = black.astype(np.float32), (255 / (white - black)).astype(np.float32)
    step = max(1, _BLOCK_VALUES // images[0].size)
    for start in range(0, len(images), step):
        block = images[start : start + step]
        if block.dtype != np.uint8 or set(spans) != {BYTES}:
            scaled = np.ma.filled((block.astype(np.float32) - offset) * factor, 0)
            block = scaled.round().clip(0, 255).astype(np.uint8)
        if block.shape[1:] == (*shape[1:], shape[0]):
            yield block
            continue
        for image in block:
            yield fitted_array(image, shape, data.resize, data.fourth_channel)[np.newaxis]


def _has_channels_first(shape: tuple[int, ...], channels: int | None, what: str) -> bool:
    """Tells (image, channel, height, width) from (image, height, width, channel)."""
    _, first, middle, last = shape
    if first != last and channels in (first, last):
        return channels == first

    def signs(count: int, far_side: int) -> int:
        """A usual number of channels counts as much as square images do."""
        return (count in _CHANNELS) + (middle == far_side > 1)

    def is_thin(count: int, far_side: int) -> bool:
        return 2 * count < min(middle, far_side)

    for_first, for_last = signs(first, last), signs(last, first)
    if not for_first and not for_last:
        for_first, for_last = is_thin(first, last), is_thin(last, first)
    if for_first != for_last:
        return for_first > for_last
    found = f"{what} is {format_shape(shape)}, so its channels may be its second or its last axis"
    choices = {
        f"reads images of {format_shape(sides)}": [f"data.channels={count}"]
        for count, sides in ((first, (middle, last)), (last, (first, middle)))
        if count <= MAX_CHANNELS
    }
    if first == last or not choices:
        raise InputError(f"{found}, and nothing tells which")
    raise AmbiguousError.between(f"{found}.", choices)


def _unfolded(
    rows: Values, wanted: int | None, data: DataSpec, what: str, earlier: TrainingReadOptions | None
) -> tuple[Values, PixelOrder | None]:
    height, width, channels = _folded(rows.shape[1], wanted, data.sides, what)
    interleaved = rows.reshape(-1, height, width, channels)
    if channels == 1:
        return interleaved, None
    planes = rows.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    order = data.pixel_order or (earlier.reading.pixel_order if earlier else None)
    if order is None:
        # In later data every image must agree, so that none is read otherwise than it is alone.
        step, odd = (1, 0.0) if earlier else (math.ceil(len(rows) / _SAMPLE), _ODD_IMAGES)
        first, second = _roughness(interleaved[::step]), _roughness(planes[::step])
        votes = (first < _SMOOTHER * second).sum(), (second < _SMOOTHER * first).sum()
        if not max(votes) or min(votes) > odd * max(votes):
            raise AmbiguousError.between(
                f"{what} has flat rows of RGB values, which can be unfolded in two ways.",
                {
                    "reads R, G, B, R, G, B, ...": ["data.pixel_order=interleaved"],
                    "reads all of R, then G, then B": ["data.pixel_order=planes"],
                },
            )
        order = "interleaved" if votes[0] > votes[1] else "planes"
    return interleaved if order == "interleaved" else planes, order


def _roughness(images: Values) -> Values:
    """Colours that are unfolded in the wrong order make neighbours differ."""
    images = images.astype(np.float32)
    down, across = (np.abs(np.diff(images, axis=axis)).sum(axis=(1, 2, 3)) for axis in (1, 2))
    return np.asarray(down + across)


def extremes(images: Values, what: str) -> tuple[float, float, str]:
    """Returns the lowest and the highest value, and the start of a message about them."""
    low, high = float(images.min()), float(images.max())
    if not math.isfinite(low + high):
        raise InputError(f"{what} has pixels that are NaN or infinite")
    return low, high, f"{what} has pixels from {low:g} to {high:g}"


def _containing(span: Range, low: float, high: float, found: str) -> Range:
    margin = _SLACK * (span[1] - span[0])
    if low < span[0] - margin or high > span[1] + margin:
        raise InputError(f"{found}, outside data.pixel_range, which is {span[0]:g} to {span[1]:g}")
    return span


def _require_bytes(images: Values, low: float, high: float, found: str) -> None:
    if not (low >= 0 and high <= 255 + _SLACK and (high > _SURELY_BYTES or is_whole(images))):
        raise InputError(
            f"{found}, which is neither 0 to 1 nor clearly 0 to 255; give the values of black and "
            f"white, as in data.pixel_range: [{math.floor(low)}, {math.ceil(high)}]"
        )


def _share_within_unit(images: Values) -> float:
    peaks = images.max(axis=(1, 2, 3))
    return float(((peaks > 0) & (peaks <= 1 + _SLACK)).mean())


def _mixed_ranges(found: str) -> InputError:
    return InputError(
        f"{found}, but some of its images go only up to 1. Store them all alike or, if those are "
        f"just dark, set data.pixel_range: [0, 255]"
    )


def is_whole(values: Values) -> bool:
    """Tells whether an array has no fractions."""
    return values.dtype.kind != "f" or bool((values % 1 == 0).all())


def _folded(count: int, wanted: int | None, size: tuple[int, int] | None, what: str) -> Shape:
    for channels in [wanted] if wanted and are_bands(wanted) else [1, 3]:
        side = math.isqrt(count // channels)
        for height, width in filter(None, (size, (side, side))):
            if height * width * channels == count:
                return height, width, channels
    raise InputError(
        f"{what} has {count:,} values an image, which is no square; set data.size: [height, width]"
    )
