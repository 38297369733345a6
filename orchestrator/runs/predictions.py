"""Defines what using a model returns. None of it is stored in the run."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runs.records.training import Scores


class ClassProbability(NamedTuple):
    """A class, and the probability that the model gives it."""

    label: str
    confidence: float


class Prediction(NamedTuple):
    """The label that a model gives one image, with its probability as `confidence`."""

    path: str
    label: str
    confidence: float
    top: list[ClassProbability]
    """The likeliest classes in order, starting with `label`."""
    unfamiliar: bool = False
    """Whether the image is much brighter or darker than the training images, or its border is."""


class Evaluation(Scores):
    """The scores on other data than the run's own, with counts of the images to beware of."""

    left_out: int
    """The images that were not scored, because the run trained or validated on them."""
    unfamiliar: int
    """The scored images that are unlike the training images."""
    notes: list[str]


class GalleryImage(NamedTuple):
    """A picture in a report, with its true `label` and the model's `answer`."""

    webp: bytes
    label: str
    name: str
    answer: str | None = None
    confidence: float | None = None


class Gallery(NamedTuple):
    """The pictures in a run's report, by section."""

    samples: Sequence[GalleryImage] = ()
    augmented: Sequence[GalleryImage] = ()
    answers: Sequence[GalleryImage] = ()
    mistakes: Sequence[GalleryImage] = ()
    absence: str | None = None
    """Why some or all of the pictures are left out."""
