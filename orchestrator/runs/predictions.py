"""Defines what using a model returns. None of it is stored in the run."""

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
    """The `label`, and then the likeliest other classes in order."""
    unfamiliar: bool = False
    """Whether the image is unlike the training images, so that its label means little."""


class TagPrediction(NamedTuple):
    """The tags that a multi-label model gives one image."""

    path: str
    labels: list[str]
    """The tags whose probability reaches their threshold, with the likeliest first."""
    confidences: dict[str, float]
    """The probability of every tag."""
    unfamiliar: bool = False


class ValuePrediction(NamedTuple):
    """What a regression model predicts for one image, in the units of its labels."""

    path: str
    value: float | dict[str, float]
    """One number or, if the model has several targets, a number for each one's name."""
    unfamiliar: bool = False


AnyPrediction = Prediction | TagPrediction | ValuePrediction


class Evaluation(Scores):
    """The scores on other data than the run's own, with counts of the images to beware of."""

    left_out: int
    """The images that were not scored, because the run trained or validated on them."""
    unfamiliar: int
    """The scored images that are unlike the training images."""
    notes: list[str]
