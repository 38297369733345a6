"""Writes the code and the words that tell an export's user how to prepare its input."""

from orchestrator.data.conversion import are_bands
from orchestrator.data.pictures import jpeg_draft_size
from orchestrator.data.values import BYTES
from orchestrator.runs.records.data import ReadOptions
from orchestrator.runs.records.run import ModelCard

_RESIZE = {"stretch": "Image.Image.resize", "crop": "ImageOps.fit", "pad": "ImageOps.pad"}
_FOR_PICTURES = """\
import numpy as np
from PIL import Image, ImageOps


def preprocess(path):
    with Image.open(path) as picture:
        picture.draft(None, {draft})  # A large JPEG is decoded at a fraction of its size.
        picture = ImageOps.exif_transpose(picture).convert("{mode}")
    picture = {resize}(picture, {size}, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.array(picture, np.float32)).transpose(2, 0, 1)
"""
_FOR_BANDS = """\
import numpy as np
import tifffile
from PIL import Image, ImageOps

RANGES = np.array({ranges}, float)  # Black and white, for each band or for all.


def preprocess(image):
    # It takes an array or a file, with the bands first or last and valued as in training.
    if not isinstance(image, np.ndarray):
        is_tiff = str(image).lower().endswith((".tif", ".tiff"))
        image = tifffile.imread(image) if is_tiff else ImageOps.exif_transpose(Image.open(image))
    image = np.asarray(image)
    if image.shape[2] != {channels}:
        image = image.transpose(1, 2, 0)
    black, white = RANGES.T
    scaled = (np.float32(image) - np.float32(black)) * np.float32(255 / (white - black))
    bands = np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8).transpose(2, 0, 1)
    pictures = map(Image.fromarray, bands)
    resized = [{resize}(each, {size}, Image.Resampling.BILINEAR) for each in pictures]
    return np.array(resized, np.float32)
"""


def describe_input(card: ModelCard) -> str:
    """Say in a line what the exported model takes."""
    channels = card.shape[0]
    kind = f"{channels} bands" if are_bands(channels) else "grey" if channels == 1 else "RGB"
    return f"float32 (batch, channel, height, width); {kind}, from 0 to 255, of any size"


def preprocessing_code(card: ModelCard, reading: ReadOptions | None) -> str:
    """Return code that turns bands, or an opaque 8-bit picture, into the pixels of `predict`."""
    channels, height, width = card.shape
    fitting = {"resize": _RESIZE[card.resize], "size": (width, height)}
    if reading and (reading.channels or len(reading.band_ranges or ()) == channels):
        ranges = reading.band_ranges or [reading.pixel_range or BYTES]
        return _FOR_BANDS.format(ranges=ranges, channels=channels, **fitting)
    mode = "L" if channels == 1 else "RGB"
    return _FOR_PICTURES.format(draft=jpeg_draft_size(card.shape), mode=mode, **fitting)
