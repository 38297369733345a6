"""Formats a model's predictions as a table, as CSV and for JSON."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from orchestrator.errors import one_line
from orchestrator.reporting.console import plain_table
from orchestrator.runs.predictions import Prediction

# A spreadsheet would run such a cell as a formula, unless it is just a number.
_FORMULA = re.compile(r"(?![-+]\d+(\.\d+)?$)[=+\-@]")


def as_table(predictions: Sequence[Prediction]) -> str:
    """Formats one or more predictions as a table for the console."""
    headers = ["Path", *("Label", ">Confidence") * len(predictions[0].top)]
    rows = [
        [each.path, *(text for label, p in each.top for text in (label, f"{p:.1%}"))]
        for each in predictions
    ]
    if any(each.unfamiliar for each in predictions):
        headers.append("Warning")
        for row, each in zip(rows, predictions, strict=True):
            row.append("unfamiliar" if each.unfamiliar else "")
    return plain_table(headers, rows)


def describe_unfamiliar(count: int, total: int) -> str:
    """Words the warning about images that are unlike the training images."""
    return (
        f"{count:,} of the {total:,} images are unlike the training images, as they or their "
        f"borders are much brighter or darker. Do not rely on their labels. Are they inverted, or "
        f"in another range of values?"
    )


def as_csv(predictions: Sequence[Prediction]) -> str:
    """Formats one or more predictions as CSV that is safe to open in a spreadsheet."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    ends = ["", *(f"_{rank}" for rank in range(2, len(predictions[0].top) + 1))]
    writer.writerow(["path", *(f"{name}{end}" for end in ends for name in ("label", "confidence"))])
    for each in predictions:
        cells = (cell for label, p in each.top for cell in (_as_text(label), f"{p:.6f}"))
        writer.writerow([_as_text(each.path), *cells])
    return text.getvalue()


def as_data(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    """Converts predictions to the dictionaries that `predict --json` prints."""
    return [
        {"path": each.path, "label": each.label, "confidence": each.confidence}
        | {"unfamiliar": each.unfamiliar}
        | ({"top": [answer._asdict() for answer in each.top]} if len(each.top) > 1 else {})
        for each in predictions
    ]


def _as_text(cell: str) -> str:
    cell = one_line(cell)
    return f"'{cell}" if _FORMULA.match(cell) else cell
