"""Checks that a run's data allows an operating point, and says if it could not be reached."""

import math

from orchestrator.errors import SpecError
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.training import Scores
from orchestrator.spec.base import suggest
from orchestrator.spec.train import OperatingPoint

NOTE_START = "The operating point"
"""Every note about it begins so, by which a new operating point finds those to replace."""


def require_possible(wanted: OperatingPoint | None, data: DataSummary) -> None:
    """Raises `SpecError` unless a threshold can be chosen for that class or tag."""
    if wanted is None:
        return
    path, kind = "train.operating_point", "tag" if data.task == "multilabel" else "class"
    if data.task == "regression":
        raise SpecError(path, "a threshold is for classes and tags, and not for regression")
    if wanted.label not in data.classes:
        hint = suggest(wanted.label, data.classes)
        raise SpecError(f"{path}.label", f"the data has no {kind} '{wanted.label}'; {hint}")
    images = data.class_counts["validation"][data.classes.index(wanted.label)]
    if not 0 < images < data.count("validation"):
        needed = f"validation images with and without the {kind} '{wanted.label}'"
        raise SpecError(f"{path}.label", f"choosing a threshold takes {needed}")


def shortfall_notes(wanted: OperatingPoint | None, validation: Scores) -> list[str]:
    """Says so if the validation images give no reason to expect the wanted recall or precision."""
    if wanted is None or (found := validation.operating_point) is None:
        return []
    measure, images = ("recall", found.images) if wanted.recall else ("precision", found.answers)
    if found.correct / (images + 1) >= wanted.target:
        return []
    start = f"{NOTE_START} may miss its {measure} of {wanted.target * 100:g}%"
    if found.correct < images:
        return [f"{start}: no threshold reaches that safely on the validation images."]
    needed = ""
    if wanted.target < 1:
        needed = f", and {math.ceil(round(wanted.target / (1 - wanted.target), 6)):,} are needed"
    return [f"{start}: it rests on only {images:,} of the validation images{needed}."]
