"""The one decoded form that every source comes to."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Labelled:
    images: Pixels
    """Image, height, width, channel."""
    labels: Indices


@dataclass(frozen=True)
class Decoded:
    classes: list[str]
    train: Labelled
    test: Labelled
