"""Finds out how a stored run read its training data, so that new images are read the same way."""

from typing import Any

from orchestrator.data.images import TrainingReadOptions
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import COLUMNS


def read_options_of(folder: RunFolder) -> TrainingReadOptions:
    """Tells how a run read its data, from its spec if it did not record that."""
    summary, data = folder.manifest().outline.data, folder.spec.data
    if summary.reading:
        return TrainingReadOptions(summary.reading, summary.classes, data.layout, summary.task)
    # The spec of such a run says 16 bits also where all its pictures had 8.
    is_dark = max(summary.mean) + 3 * max(summary.std) < 0.25
    known: dict[str, Any] = {
        **{key: getattr(data, key) for key in COLUMNS},
        "layout": "CLASS",
        "bits": data.bits if data.bits != 16 or is_dark else None,
        "pixel_range": data.pixel_range,
        "class_names": summary.classes if data.is_built_in else None,
        "column_order": "unknown" if data.source == "csv" else None,
    }
    return TrainingReadOptions(ReadOptions.model_validate(known), summary.classes)
