"""Formats a model's predictions as a table, as CSV and for JSON."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.errors import one_line
from orchestrator.reporting.console import measurement, plain_table
from orchestrator.runs.predictions import AnyPrediction, Prediction, TagPrediction, ValuePrediction

# A spreadsheet would run such a cell as a formula, unless it is just a number.
_FORMULA = re.compile(r"(?![-+]\d+(\.\d+)?$)[=+\-@]")
_USUAL_FALSE_ALARMS = 0.05


def as_table(predictions: Sequence[AnyPrediction]) -> str:
    """Formats one or more predictions as a table for the console."""
    headers = ["Path", *(header for header, _ in _table_cells(predictions[0]))]
    rows = [[each.path, *(text for _, text in _table_cells(each))] for each in predictions]
    if any(each.unfamiliar for each in predictions):
        headers.append("Warning")
        for row, each in zip(rows, predictions, strict=True):
            row.append("unfamiliar" if each.unfamiliar else "")
    return plain_table(headers, rows)


def describe_unfamiliar(count: int, total: int) -> str:
    """Words the warning about images that are unlike the training images."""
    cause = "Are they of another kind, inverted, or in another range of values?"
    if count <= _USUAL_FALSE_ALARMS * total:
        cause = "A few in a hundred are marked even among images of the same kind."
    return (
        f"{count:,} of the {total:,} images are unlike the training images, so their answers are "
        f"less reliable. {cause}"
    )


def as_csv(predictions: Sequence[AnyPrediction]) -> str:
    """Formats one or more predictions as CSV that is safe to open in a spreadsheet."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    headers = (as_text(header) for header, _ in _csv_cells(predictions[0]))
    writer.writerow(["path", *headers, "unfamiliar"])
    for each in predictions:
        cells = (cell for _, cell in _csv_cells(each))
        writer.writerow([as_text(each.path), *cells, str(each.unfamiliar).lower()])
    return text.getvalue()


def as_data(predictions: Sequence[AnyPrediction]) -> list[dict[str, Any]]:
    """Converts predictions to the dictionaries that `predict --json` prints."""
    found = [each._asdict() for each in predictions]
    for each in found:
        if len(top := each.pop("top", ())) > 1:
            each["top"] = [answer._asdict() for answer in top]
    return found


def _table_cells(prediction: AnyPrediction) -> Iterator[tuple[str, str]]:
    """Yields the header and the text of each column after the path."""
    match prediction:
        case Prediction():
            for label, confidence in prediction.top:
                yield from (("Label", label), (">Confidence", f"{confidence:.1%}"))
        case TagPrediction(_, labels, confidences):
            yield "Tags", ", ".join(f"{tag} {confidences[tag]:.0%}" for tag in labels) or "-"
        case ValuePrediction():
            yield from ((f">{name}", measurement(x)) for name, x in _values(prediction).items())


def _csv_cells(prediction: AnyPrediction) -> Iterator[tuple[str, str]]:
    match prediction:
        case Prediction():
            for rank, (label, confidence) in enumerate(prediction.top, start=1):
                end = f"_{rank}" if rank > 1 else ""
                yield f"label{end}", as_text(label)
                yield f"confidence{end}", f"{confidence:.6f}"
        case TagPrediction(_, labels, confidences):
            yield "labels", as_text(";".join(labels))
            yield from ((f"confidence_{tag}", f"{x:.6f}") for tag, x in confidences.items())
        case ValuePrediction():
            yield from ((name, f"{x:.8g}") for name, x in _values(prediction).items())


def _values(prediction: ValuePrediction) -> dict[str, float]:
    return prediction.value if isinstance(prediction.value, dict) else {"value": prediction.value}


def as_text(cell: str) -> str:
    """Keeps a CSV's cell on one line, and keeps a spreadsheet from running it as a formula."""
    cell = one_line(cell)
    return f"'{cell}" if _FORMULA.match(cell) else cell
