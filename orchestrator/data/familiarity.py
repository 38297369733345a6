"""Tells whether an image is about as bright as the training images, overall and at its border.

A model answers with confidence also for dark digits on white when it has seen only light ones on
black, or for a picture that was read with the wrong bit depth. These two measures catch such cases.
"""

import math

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.images import ImageArray, Indices, Pixels
from orchestrator.runs.records.data import DataSummary

_MOST_MEASURED_IMAGES, _MOST_MEASURED_VALUES = 2_000, 1 << 25
# A few odd training images must not make everything familiar.
_OUTLIERS = 0.005
# The limits lie this many grey levels, and this share of the training images' range, outside it.
_MARGIN_LEVELS, _MARGIN_SHARE = 32, 0.25
_DARKER = 4


def usual_brightness(images: ImageArray, rows: Indices) -> list[tuple[float, float]]:
    """Returns the limits of both measures, from an even sample of the training images."""
    most = min(
        _MOST_MEASURED_IMAGES, math.ceil(_MOST_MEASURED_VALUES / math.prod(images.shape[1:]))
    )
    sample = images[rows[:: math.ceil(len(rows) / most)]]
    measures, cut = np.sort(_brightness(sample), axis=0), int(len(sample) * _OUTLIERS)
    low, high = measures[cut], measures[-1 - cut]
    margin = _MARGIN_LEVELS + _MARGIN_SHARE * (high - low)
    # A picture that was read with too many bits is dark by a factor, and not by many levels.
    limits = np.stack([np.maximum(low - margin, low / _DARKER), high + margin], axis=1).round(1)
    return [(lowest, highest) for lowest, highest in limits.tolist()]


def are_unfamiliar(images: Pixels, data: DataSummary) -> NDArray[np.bool_]:
    """Marks the images that lie outside the limits."""
    # A run that has no limits still has the mean and the deviation of its pixels.
    mean, std = 255 * np.mean(data.mean), 255 * np.mean(data.std)
    reach = 2 * std + _MARGIN_LEVELS
    low, high = np.array(data.usual_brightness or [(mean - reach, mean + reach)] * 2).T
    measures = _brightness(images)
    return np.asarray(((measures < low) | (measures > high)).any(axis=1))


def _brightness(images: Pixels) -> NDArray[np.float64]:
    """The mean of each image, and the mean of its outermost pixels."""
    border = np.concatenate([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], 1)
    flat = (each.reshape(len(images), -1) for each in (images, border))
    return np.stack([each.sum(axis=1, dtype=np.uint32) / each.shape[1] for each in flat], axis=1)
