"""Formats what `evaluate` and `audit` say about single images, as CSV and for the console."""

import csv
import io
from collections.abc import Iterator, Sequence

from orchestrator.reporting.console import TextConsole, counted, rich_table
from orchestrator.reporting.predictions import as_text
from orchestrator.runs.per_image import AuditResult, ImageResult, LabelValue, describe_label

_MOST_ERRORS, _MOST_SETS, _MOST_OF_A_SET = 20, 10, 4


def results_as_csv(results: Sequence[ImageResult]) -> str:
    """Formats a row for each image, as CSV that is safe to open in a spreadsheet."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(as_text(header) for header, _ in _cells(results[0]))
    writer.writerows((cell for _, cell in _cells(each)) for each in results)
    return text.getvalue()


def _cells(result: ImageResult) -> Iterator[tuple[str, str]]:
    """Yields each column's header and text. The first five are the same for every task."""
    yield from (("path", as_text(result.path)), ("split", result.split))
    yield from (("label", _cell(result.label)), ("prediction", _cell(result.prediction)))
    yield "confidence", "" if result.confidence is None else f"{result.confidence:.6f}"
    if isinstance(result.label, list):
        yield from ((f"confidence_{tag}", f"{x:.6f}") for tag, x in result.probabilities.items())
    for column, values in (("label", result.label), ("prediction", result.prediction)):
        if isinstance(values, dict):
            yield from ((f"{column}_{name}", _cell(x)) for name, x in values.items())


def _cell(value: LabelValue) -> str:
    if isinstance(value, dict):
        return _cell(list(map(_cell, value.values())))
    if isinstance(value, list):
        return as_text(";".join(value))
    return as_text(value) if isinstance(value, str) else f"{value:.15g}"


def show_audit(console: TextConsole, result: AuditResult) -> None:
    """Prints the first label errors, the first sets of near duplicates, and the notes."""
    errors, sets = result.label_errors, result.near_duplicates
    console.say(
        (counted(len(errors), "likely label error"), "bold"),
        f" in {counted(result.images, 'image')}",
    )
    if errors:
        table = rich_table(("Path", "Split", "Label", "Suggested", ">Score"))
        for each in errors[:_MOST_ERRORS]:
            labels = map(describe_label, (each.label, each.suggested))
            table.add_row(each.path, each.split, *labels, f"{each.score:.2f}")
        if (more := len(errors) - _MOST_ERRORS) > 0:
            table.add_row(f"and {more:,} more", style="dim")
        console.show(table)
    console.say((f"{counted(len(sets), 'set')} of near duplicates", "bold"), " across splits")
    for paths in sets[:_MOST_SETS]:
        more = len(paths) - _MOST_OF_A_SET
        console.say("  ", " = ".join(paths[:_MOST_OF_A_SET]), f" and {more:,} more" * (more > 0))
    if (more := len(sets) - _MOST_SETS) > 0:
        console.say((f"  and {more:,} more", "dim"))
    console.line()
    for note in result.notes:
        console.note(note)
