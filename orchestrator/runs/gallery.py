"""Defines the pictures and curves of a run's report. None of it is stored in the run."""

from collections.abc import Sequence
from typing import NamedTuple


class GalleryImage(NamedTuple):
    """A picture in a report, with its true `label` and the model's `answer`."""

    webp: bytes
    label: str
    name: str
    answer: str | None = None
    confidence: float | None = None
    is_wrong: bool = False


class Confusion(NamedTuple):
    """One kind of mistake, such as "Taken for rose", with its most confident examples."""

    title: str
    images: int
    examples: list[GalleryImage]


class ClassMistakes(NamedTuple):
    """The mistakes that concern one class or tag, with the commonest confusions first."""

    name: str
    images: int
    mistakes: int
    confusions: list[Confusion]


class PrecisionRecall(NamedTuple):
    """The precision and the recall of one class or tag at every threshold."""

    name: str
    recall: list[float]
    precision: list[float]
    operating_point: tuple[float, float] | None
    """The recall and the precision of the model's own answers, if it ever gave this one."""


class TargetFit(NamedTuple):
    """Some true values of one regression target, and the values that the model predicts."""

    name: str
    true: list[float]
    predicted: list[float]


class Gallery(NamedTuple):
    """The pictures in a run's report, by section."""

    samples: Sequence[GalleryImage] = ()
    augmented: Sequence[GalleryImage] = ()
    answers: Sequence[GalleryImage] = ()
    mistakes: Sequence[GalleryImage] = ()
    mistakes_by_class: Sequence[ClassMistakes] = ()
    curves: Sequence[PrecisionRecall] = ()
    fits: Sequence[TargetFit] = ()
    absence: str | None = None
    """Why some or all of the pictures are left out."""
