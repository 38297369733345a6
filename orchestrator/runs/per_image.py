"""Defines what `evaluate` and `audit` say about single images. None of it is stored in a run."""

from typing import Literal, NamedTuple

from orchestrator.runs.records.base import Record
from orchestrator.spec.data import TaskName

SplitChoice = Literal["train", "validation", "test", "all"]
LabelValue = str | list[str] | float | dict[str, float]
"""A class, a list of tags, a number, or a number for each of several targets."""


class ImageResult(NamedTuple):
    """One labelled image, and what a model says about it."""

    path: str
    split: str
    """train, validation or test. It is "other" for other data that has no splits."""
    label: LabelValue
    prediction: LabelValue
    confidence: float | None
    """The probability of the predicted class or, for tags, that of the least sure yes or no."""
    error: float
    """It is 0 for a right answer, and grows with a wrong one's confidence or distance."""
    probabilities: dict[str, float]
    """The probability of each tag, or of both of two classes. Otherwise it is empty."""
    unfamiliar: bool = False


class LabelError(Record):
    """An image whose label is likely to be wrong."""

    path: str
    index: int
    """Its index in the array or the shard that holds it, or else in the data as it was read."""
    split: str
    label: LabelValue
    suggested: LabelValue
    score: float
    """How suspect the label is, from 0 to 1."""


class AuditResult(Record):
    """What `audit` found in a dataset."""

    task: TaskName
    images: int
    label_errors: list[LabelError]
    """The most suspect comes first."""
    near_duplicates: list[list[str]]
    """The paths of each set of images that show the same thing and lie in different splits."""
    notes: list[str]


class ReviewImage(NamedTuple):
    """A picture on the audit's review page."""

    path: str
    split: str
    label: LabelValue
    webp: bytes


class Review(NamedTuple):
    """What the review page shows besides the `AuditResult`: pictures of its first findings."""

    name: str
    is_tiny: bool
    label_errors: list[ReviewImage]
    near_duplicates: list[list[ReviewImage]]
    left_out: list[str]
    """The paths that the spec leaves out already, with which the new list begins."""


def describe_label(label: LabelValue) -> str:
    """Puts a label into words, for a table or a caption."""
    if isinstance(label, str):
        return label
    if isinstance(label, list):
        return ", ".join(label) or "no tag"
    return ", ".join(f"{x:.4g}" for x in (label.values() if isinstance(label, dict) else [label]))
