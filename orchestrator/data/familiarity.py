"""Measures how bright the training images are, overall and at their borders.

A model answers with confidence also for dark digits on white when it has seen only light ones on
black, or for a picture that was read with the wrong bit depth. These two measures catch such cases,
however few the training images are. `inference/unfamiliar.py` applies them.
"""

import math
from statistics import fmean
from typing import Any

import numpy as np

from orchestrator.data.images import ImageArray, Indices
from orchestrator.runs.records.data import DataSummary

_MOST_MEASURED_IMAGES, _MOST_MEASURED_VALUES = 2_000, 1 << 25
# A few odd training images must not make everything familiar.
_OUTLIERS = 0.005
# The limits lie this many grey levels, and this share of the training images' range, outside it.
_MARGIN_LEVELS, _MARGIN_SHARE = 32, 0.25
_DARKER = 4


def even_sample(images: ImageArray, rows: Indices) -> Indices:
    """Returns as many of the rows as can be measured in a moment."""
    most = min(
        _MOST_MEASURED_IMAGES, math.ceil(_MOST_MEASURED_VALUES / math.prod(images.shape[1:]))
    )
    return rows[:: math.ceil(len(rows) / most)]


def usual_brightness(images: ImageArray, rows: Indices) -> list[tuple[float, float]]:
    """Returns the limits of both measures, from an even sample of the training images."""
    sample = images[even_sample(images, rows)]
    measures, cut = np.sort(brightness(sample)).T, int(len(sample) * _OUTLIERS)
    low, high = measures[cut], measures[-1 - cut]
    margin = _MARGIN_LEVELS + _MARGIN_SHARE * (high - low)
    # A picture that was read with too many bits is dark by a factor, and not by many levels.
    limits = np.stack([np.maximum(low - margin, low / _DARKER), high + margin], axis=1).round(1)
    return [(lowest, highest) for lowest, highest in limits.tolist()]


def brightness_limits(data: DataSummary) -> list[tuple[float, float]]:
    """Returns a run's limits. One that has none still has the mean and deviation of its pixels."""
    mean, reach = 255 * fmean(data.mean), 2 * 255 * fmean(data.std) + _MARGIN_LEVELS
    return data.usual_brightness or [(mean - reach, mean + reach)] * 2


def brightness(images: Any) -> list[Any]:
    """Returns the mean of each image, and the mean of its outermost pixels.

    The images (image, height, width, channel) are an array or a tensor, since a run is planned
    without PyTorch, and an export can hold only PyTorch's operations.
    """
    _, height, width, channels = images.shape
    edges = images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]
    border = sum(each.sum((1, 2)) for each in edges) / (2 * (height + width) * channels)
    return [images.sum((1, 2, 3)) / (height * width * channels), border]
