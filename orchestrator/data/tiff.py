"""Reads the bands of a TIFF with tifffile, as Pillow knows only grey and colour pictures."""

import logging
import math
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# No picture is this narrow, so a stack of such pages is one picture with its bands last.
_NARROW = 16

# Without a handler, its remarks on a damaged file would be printed beside our own message.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Tiff:
    """The first image of a TIFF, with its bands wherever the file's metadata puts them.

    Other pages count as bands only if there are as many as the `wanted` bands.
    """

    def __init__(self, file: IO[bytes], wanted: int | None = None) -> None:
        import tifffile

        if not (series := tifffile.TiffFile(file, name="picture.tif").series):
            raise ValueError("the TIFF is damaged")
        self._series = series[0]
        self._page: Any = self._series.keyframe
        axes, shape = self._series.axes, self._series.shape
        # This is how tifffile saves an array of (height, width, band) unless it is told more.
        if axes == "QYX" and shape[2] <= _NARROW and 2 * shape[2] <= min(shape[:2]):
            axes = "YXC"
        elif axes[1:] == "YX" and shape[0] == wanted:
            axes = "CYX"
        self._axes = axes
        self.height, self.width = shape[axes.index("Y")], shape[axes.index("X")]
        self.bands: int = math.prod(n for axis, n in zip(axes, shape, strict=True) if axis in "CS")
        self.pages: int = math.prod(shape) // (self.height * self.width * self.bands)
        self.size: int = math.prod(shape)

    @property
    def is_picture(self) -> bool:
        """Whether it is grey or colour, with at most one more channel, as Pillow reads them."""
        page, kind = self._page, self._page.photometric.name
        if self.bands == 1:
            return True
        if self.bands != page.samplesperpixel or page.dtype.kind != "u":
            return False
        if kind.startswith("MINIS"):
            return self.bands == 2 and self.has_alpha
        return self.bands <= 4 or kind != "RGB"

    @property
    def has_fourth_channel(self) -> bool:
        """Whether it has four channels, and they are not the inks of CMYK."""
        return self.bands == 4 and self._page.photometric.name != "SEPARATED"

    @property
    def has_alpha(self) -> bool:
        """Whether it calls a channel transparency. Many programs call any fourth channel so."""
        return any(self._page.extrasamples)

    @property
    def needs_codec(self) -> bool:
        """Whether tifffile lacks its compression, as it lacks LZW without imagecodecs."""
        import tifffile

        return self._page.compression not in tifffile.TIFF.DECOMPRESSORS

    def values(self) -> NDArray[Any]:
        """Returns (height, width, band), masked where the file says that it has no data."""
        if self.needs_codec:
            raise ValueError(
                f"bands with {self._page.compression.name} compression need a further package: "
                f"pip install imagecodecs"
            )
        first = tuple(slice(None) if axis in "YXCS" else 0 for axis in self._axes)
        axes = [axis for axis in self._axes if axis in "YXCS"]
        values = self._series.asarray(maxworkers=1)[first]
        values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
        values = values.reshape(self.height, self.width, self.bands)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"its values are {values.dtype}, and not real numbers")
        is_missing = ~np.isfinite(values)
        if "GDAL_NODATA" in self._page.tags and values.dtype != np.uint8:
            is_missing |= values == self._page.nodata
        return np.ma.masked_array(values, is_missing) if is_missing.any() else np.asarray(values)
