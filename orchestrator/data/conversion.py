"""Brings a decoded picture to the bit depth, the channels and the size that a model takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from orchestrator.data.images import Pixels
from orchestrator.errors import InputError
from orchestrator.spec.data import FourthChannel, Resize
from orchestrator.spec.model import Shape

# A 16-bit picture that stays below this may just as well use 14 bits or fewer.
SURELY_16_BITS = 2**14
_FILTER = Image.Resampling.BILINEAR


def are_bands(channels: int | None) -> bool:
    """Tells whether so many channels are separate bands, and not grey or RGB."""
    return channels not in (None, 1, 3)


def require_channels(
    found: int, wanted: int, fourth_channel: FourthChannel | None, what: str = "it"
) -> None:
    """Refuses channels that cannot become the wanted ones. Grey, RGB and RGBA can be converted."""
    has_bands = fourth_channel == "band" if found == 4 else are_bands(found)
    if found != wanted and (has_bands or are_bands(wanted)):
        bands = "1 band" if found == 1 else f"{found} bands"
        raise InputError(f"{what} has {bands}, but the model takes {wanted}")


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


def fitted_array(
    image: Pixels, shape: Shape, resize: Resize, fourth_channel: FourthChannel | None
) -> Pixels:
    """Does the same for an array of (height, width, channel). Each band is resized on its own."""
    if are_bands(shape[0]):
        bands = map(Image.fromarray, image.transpose(2, 0, 1))
        return np.dstack([fitted(band, (1, *shape[1:]), resize) for band in bands])
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return fitted(picture, shape, resize, fourth_channel)


def in_eight_bits(picture: Image.Image, bits: int | None) -> Image.Image:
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


def looks_like_alpha(channel: NDArray[Any], opaque: float, least: float = 0.5) -> bool:
    """Tells whether at `least` this share of a channel is fully opaque or fully clear."""
    return bool(((channel == 0) | (channel == opaque)).mean() >= least)


def _flattened(picture: Image.Image) -> Image.Image:
    """Lays a transparent picture on white, or on black if nothing would be left to see."""
    if not picture.has_transparency_data:
        return picture
    layer = picture.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    if flat.convert("L").getextrema() == (255, 255):
        return Image.alpha_composite(Image.new("RGBA", layer.size, "black"), layer)
    return flat
