"""What a model says of images. These are handed about, and never stored in a run."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runs.records.training import Scores


class Answer(NamedTuple):
    label: str
    confidence: float


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float
    top: list[Answer]
    """The likeliest classes, from `label` down."""
    unfamiliar: bool = False
    """Whether the image is much brighter or darker than the training images, or its border is."""


class Evaluation(Scores):
    """The scores on other data than the run's own, with what was left out of that."""

    left_out: int
    """The images that were not scored, because the run trained or validated on them."""
    unfamiliar: int
    """The scored images that are unlike the training images."""
    notes: list[str]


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
