"""Encodes decoded images as the small pictures that the HTML pages hold."""

import io

from PIL import Image

from orchestrator.data.images import Pixels

_LARGEST_SIDE, _LARGEST_LOSSLESS_SIDE = 160, 64


def thumbnail(pixels: Pixels) -> bytes:
    """Returns one image (height, width, channel) as a WebP file."""
    channels = pixels.shape[2]
    # Of several bands, the first three are shown as RGB.
    shown = pixels[..., 0] if channels == 1 else pixels[..., [0, 1, min(2, channels - 1)]]
    picture = Image.fromarray(shown)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    is_lossless = max(picture.size) <= _LARGEST_LOSSLESS_SIDE
    picture.save(content := io.BytesIO(), "WEBP", lossless=is_lossless, quality=85)
    return content.getvalue()
