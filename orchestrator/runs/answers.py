"""What a model says of images. These are handed about, and never stored in a run."""

from collections.abc import Sequence
from typing import NamedTuple


class Answer(NamedTuple):
    label: str
    confidence: float


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float
    top: list[Answer]
    """The likeliest classes, from `label` down."""


class Shown(NamedTuple):
    """A picture in a report."""

    webp: bytes
    label: str
    name: str
    answer: str | None = None
    confidence: float | None = None


class Gallery(NamedTuple):
    samples: Sequence[Shown] = ()
    augmented: Sequence[Shown] = ()
    answers: Sequence[Shown] = ()
    mistakes: Sequence[Shown] = ()
    absence: str | None = None
    """Why some or all of the pictures are left out."""
