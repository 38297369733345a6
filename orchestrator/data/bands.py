"""Decides, once and from the training data, how many bands it has and what their values mean.

Pixels are cached in 8 bits. A sensor's bands differ too much to share those 256 levels, as one may
run to 20 where another runs to 4,000, so each band gets a range of its own.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from orchestrator.data.conversion import are_bands, looks_like_alpha
from orchestrator.data.images import SourcePart
from orchestrator.data.picture_files import Picture
from orchestrator.data.pictures import (
    ImageHeader,
    StoredValues,
    UnreadablePicture,
    has_transparency,
    read_each,
    read_picture,
)
from orchestrator.data.values import (
    BYTES,
    Range,
    Values,
    extremes,
    is_whole,
    sample_of,
    training_range,
)
from orchestrator.errors import InputError, SpecError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import MAX_CHANNELS, DataSpec
from orchestrator.spec.model import Shape

Item = TypeVar("Item")

_FILES_FOR_ALPHA, _FILES_FOR_RANGES = 16, 256
_SAMPLED_PIXELS = 1024
# This share of a band's values is clipped at each end, so that a few clouds leave levels for land.
_CLIPPED = 0.001
# Bands keep the range 0 to 1, or 0 to 255, if each of them fills this much of it.
_LEAST_FILLED = 1 / 8


def count_bands(
    parts: Sequence[SourcePart], headers: Sequence[ImageHeader | UnreadablePicture], data: DataSpec
) -> int | None:
    """Returns the number of bands that are kept, or None for grey and colour pictures."""
    if data.channels:
        return data.channels if are_bands(data.channels) else None
    if not any(isinstance(each, ImageHeader) and each.bands for each in headers):
        return None
    is_band = _is_fourth_a_band(parts, headers, data)
    names = (name for part in parts for name in part.names)
    counts, examples = Counter[int | None](), dict[int | None, str]()
    for name, header in zip(names, headers, strict=True):
        if isinstance(header, ImageHeader):
            bands = header.bands if header.bands != 4 or is_band else None
            counts[bands] += 1
            examples.setdefault(bands, name)
    if len(counts) > 1 and not data.skip_unreadable:
        raise _mixed_bands(counts, examples, data)
    if (bands := counts.most_common(1)[0][0]) and bands > MAX_CHANNELS:
        raise InputError(f"{examples[bands]} has {bands:,} bands; the limit is {MAX_CHANNELS}")
    return bands


def with_band_scale(
    reading: ReadOptions, train: SourcePart, shape: Shape, data: DataSpec, what: str
) -> ReadOptions:
    """Adds the values of black and white to `reading`, for all bands or for each."""
    if isinstance(train.images, list):
        images = _stored_values(train.images, shape, data)
    else:
        extremes(train.images, what)  # This refuses NaN.
        images = list(sample_of(train.images))
    if not images:
        return reading  # Decoding goes on to say what is wrong with each file.
    # Files with another number of channels are refused when they are decoded.
    samples = [_some_pixels(each) for each in images if each.shape[-1] == images[0].shape[-1]]
    if len(dtypes := {each.dtype.name for each in samples}) > 1 and "uint8" in dtypes:
        raise InputError(f"{data.path} mixes bands of {some_of(sorted(dtypes))}; store them alike")
    reading = reading.updated(dtype=np.result_type(*dtypes).name)
    if data.pixel_range:
        return reading.updated(pixel_range=tuple(data.pixel_range))
    if reading.dtype == "uint8":
        return reading.updated(pixel_range=BYTES)
    if data.bits:
        return reading.updated(pixel_range=(0, 2**data.bits - 1))
    if data.band_ranges:
        return reading.updated(band_ranges=_stated_ranges(data.band_ranges, images[0].shape[-1]))
    pixels = np.concatenate([np.ma.filled(each.astype(float), np.nan) for each in samples])
    spans = [_range_of(band[~np.isnan(band)]) for band in pixels.T]
    if not isinstance(train.images, list) and (usual := _usual_range(train.images, spans)):
        return reading.updated(pixel_range=usual)
    return reading.updated(band_ranges=spans)


def later_ranges(images: Values, data: DataSpec, trained: ReadOptions, what: str) -> list[Range]:
    """Returns the training data's ranges, unless these images are plainly on another scale."""
    assert trained.band_ranges
    if not np.ma.is_masked(images):
        extremes(images, what)  # This refuses NaN.
    if data.band_ranges and images.dtype != np.uint8:
        return _stated_ranges(data.band_ranges, images.shape[3])
    if (found := images.shape[3]) != (known := len(trained.band_ranges)):
        raise InputError(f"{what} has {found} channels, but the training images had {known}")
    had_fractions = np.dtype(trained.dtype).kind == "f"
    is_alike = images.dtype.kind == "f" if had_fractions else is_whole(images)
    if images.dtype == np.uint8 or not is_alike:
        raise InputError(
            f"{what} holds {images.dtype}, but the training images held {trained.dtype}; store "
            f"both alike, or give the values of black and white in data.pixel_range"
        )
    return trained.band_ranges


def unread_pages(headers: Sequence[ImageHeader], shape: Shape) -> list[str]:
    """Returns a note if TIFFs have further pages, which may be bands that nothing marks as such."""
    pages = [each.pages for each in headers if each.pages > 1 and each.is_grey]
    if not pages or are_bands(shape[0]):
        return []
    is_alike = len(pages) == len(headers) and len(set(pages)) == 1 and are_bands(pages[0])
    hint = f" If the pages are bands, set data.channels: {pages[0]}." if is_alike else ""
    return [f"Of {len(pages):,} TIFFs with several pages, only the first page is read.{hint}"]


def _is_fourth_a_band(
    parts: Sequence[SourcePart], headers: Sequence[ImageHeader | UnreadablePicture], data: DataSpec
) -> bool:
    if data.fourth_channel:
        return data.fourth_channel == "band"
    train = next(part for part in parts if part.split == "train")
    if not isinstance(train.images, list):
        return train.images.shape[3] == 4 and not _ends_in_alpha(train.images, data)
    files = [
        file
        for file, header in zip((f for part in parts for f in part.images), headers, strict=True)
        if isinstance(header, ImageHeader) and header.bands == 4
    ]
    answers = list(read_each(has_transparency, _spread(files, _FILES_FOR_ALPHA)))
    return answers.count(False) > answers.count(True)


def _ends_in_alpha(images: Values, data: DataSpec) -> bool:
    """A band may be black nearly everywhere too, but transparency is also opaque somewhere."""
    with suppress(InputError):  # Values in an unknown range are a sensor's.
        opaque, fourth = training_range(images, data.pixel_range, "")[1], sample_of(images)[..., 3]
        return looks_like_alpha(fourth, opaque) and bool(fourth.max() >= opaque)
    return False


def _mixed_bands(
    counts: Counter[int | None], examples: dict[int | None, str], data: DataSpec
) -> InputError:
    kinds = "; ".join(
        f"{count:,} with {f'{bands} bands' if bands else 'grey or RGB'}, such as {examples[bands]}"
        for bands, count in counts.most_common(4)
    )
    advice = "Store them alike, or set data.skip_unreadable: true to keep the commonest kind."
    if counts.keys() == {None, 4}:
        advice = (
            "The fourth does not look like transparency; --set data.fourth_channel=drop leaves it "
            "out, and --set data.fourth_channel=alpha takes it as that."
        )
    return InputError(f"{data.path} mixes images: {kinds}. {advice}")


def _stored_values(files: Sequence[Picture], shape: Shape, data: DataSpec) -> list[Values]:
    """Returns some pixels from each of a sample of the files."""

    def read(file: Picture) -> Values | None:
        picture = read_picture(file, shape, data.resize, data.bits, data.fourth_channel or "band")
        if not isinstance(picture, StoredValues):
            return None
        is_wanted = picture.values.shape[-1] == shape[0] or not are_bands(shape[0])
        return _some_pixels(picture.values) if is_wanted else None

    sample = read_each(read, _spread(files, _FILES_FOR_RANGES))
    return [each for each in sample if isinstance(each, np.ndarray)]


def _spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / count) or 1]


def _some_pixels(image: Values) -> Values:
    """Returns (pixel, band). They are drawn by chance, as a fixed step could stay in one column."""
    pixels = image.reshape(-1, image.shape[-1])
    if len(pixels) <= _SAMPLED_PIXELS:
        return pixels
    return pixels[np.random.default_rng(0).integers(len(pixels), size=_SAMPLED_PIXELS)]


def _stated_ranges(ranges: Sequence[Sequence[float]], bands: int) -> list[Range]:
    if len(ranges) != bands:
        raise SpecError(
            "data.band_ranges",
            f"it has {len(ranges)} ranges, but the images have {bands} bands; with null, the "
            f"ranges are worked out",
        )
    return [(black, white) for black, white in ranges]


def _range_of(band: Values) -> Range:
    for clipped in (_CLIPPED, 0) if len(band) else ():
        black, white = np.quantile(band, [clipped, 1 - clipped]).tolist()
        if black < white:
            return black, white
    # A band that never varies in the sample still needs a range.
    return (value := float(band[0]) if len(band) else 0), value + max(1, abs(value))


def _usual_range(images: Values, spans: Sequence[Range]) -> Range | None:
    with suppress(InputError):
        black, white = usual = training_range(images, None, "")
        narrowest = min(high - low for low, high in spans)
        if narrowest >= _LEAST_FILLED * (white - black) or is_whole(images):
            return usual
    return None
