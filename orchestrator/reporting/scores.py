"""Shows how well a model did: its metrics, its scores by output and its learning curves."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import cast

from rich.table import Table
from rich.text import Text

from orchestrator.reporting.console import TextConsole, counted, percent, rich_table, score
from orchestrator.reporting.predictions import describe_unfamiliar
from orchestrator.runs.comparison import metric_name
from orchestrator.runs.predictions import Evaluation
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.training import Epoch, Scores
from orchestrator.runs.statistics import (
    class_scores,
    commonest_confusions,
    interval,
    proportion_interval,
    telling_classes,
    weakest_first,
)
from orchestrator.spec.train import Metric

_MAX_CLASSES = 20
_MAX_CONFUSIONS = 10
_ROWS, _MAX_COLUMNS, _MARGIN = 8, 40, 10
_BLANK_BRAILLE = "\u2800"
_STYLES = {"train": "blue", "validation": "yellow"}


def show_splits(console: TextConsole, result: Result) -> None:
    """Prints a run's validation and test scores, and the recalls of the last that it has."""
    for title, scores in (("  Validation  ", result.validation), ("  Test        ", result.test)):
        if scores:
            show_scores(console, title, scores, result.metric)
        if scores and (scores is result.test or not result.test):
            show_recalls(console, len(title), scores, result.classes)
    if not result.test and result.status == "finished":
        console.say("  Test        not scored, as data.test is false")


def show_scores(console: TextConsole, title: str, scores: Scores, metric: Metric) -> None:
    """Prints a split's scores after a title: one line for classes, or else one for each metric."""
    if scores.accuracy is not None:
        wrong = round(scores.count * (1 - scores.accuracy))
        details = f"  {wrong:,} of {counted(scores.count, 'image')} wrong, loss {scores.loss:.4f}"
        details += f"; 95% interval {describe_interval(interval(scores))}"
        console.say(title, (percent(scores.accuracy), "bold"), details)
        shown: list[Metric] = [] if metric in ("accuracy", "loss") else [metric]
    else:
        console.say(title, f"{counted(scores.count, 'image')}, loss {scores.loss:.4f}")
        shown = list(scores.metrics)
    for each in shown:
        value = f"{metric_name(each):<4} {score(scores.value(each), each):>7}"
        details = f"  95% interval {describe_interval(interval(scores, each), each)}"
        if each in scores.baselines:
            details += f"; {score(scores.baselines[each], each)} without looking at the image"
        console.say(" " * len(title), (value, "bold" if each == metric else ""), details)


def show_recalls(console: TextConsole, indent: int, scores: Scores, classes: list[str]) -> None:
    """Prints the recall and precision at an operating point, and any that accuracy may hide."""
    for name, text in describe_recalls(scores, classes):
        console.say(" " * indent, (name, "bold"), f": {text}")


def describe_recalls(scores: Scores, classes: list[str]) -> Iterator[tuple[str, str]]:
    """Yields the name of each such class or tag, and its figures."""
    point = scores.operating_point
    rows = [(point.label, point.correct, point.images, point.answers)] if point else []
    if scores.accuracy is not None:
        counts = scores.correct_per_class(), scores.images_per_class(), scores.answers_per_class()
        by_class = list(zip(classes, *counts, strict=True))
        rows += [by_class[each] for each in telling_classes(scores) if by_class[each] not in rows]
    for name, correct, images, answers in rows:
        recall, precision = (_with_interval(correct, each) for each in (images, answers))
        end = f", at a threshold of {point.threshold:.3g}" if point and name == point.label else ""
        yield name, f"recall {recall}, precision {precision}{end}"


def _with_interval(part: int, whole: int) -> str:
    bounds = proportion_interval(part, whole)
    return f"{part / whole:.1%} ({bounds[0] * 100:.1f} to {bounds[1]:.1%})" if bounds else "-"


def describe_interval(bounds: tuple[float, float] | None, metric: Metric = "accuracy") -> str:
    """Formats a confidence interval as "98.10 to 98.90%", and None as a dash."""
    low, high = (score(each, metric) for each in bounds or (None, None))
    return f"{low.removesuffix('%')} to {high}" if bounds else "-"


def output_rows(scores: Scores, names: list[str]) -> tuple[list[str], list[list[str]]]:
    """Returns the headers, and a row for each tag or target. Of many, the weakest come first."""
    columns = scores.per_output
    headers = ["Tag" if scores.thresholds else "Target", *(f">{heading(key)}" for key in columns)]
    rows = list(zip(names, *columns.values(), strict=True))
    if len(rows) > _MAX_CLASSES:
        rows.sort(key=lambda row: math.inf if row[1] is None else row[1])

    def cell(key: str, value: float | None) -> str:
        return f"{value:,.0f}" if key == "images" else score(value, key)

    return headers, [[name, *map(cell, columns, values)] for name, *values in rows]


def heading(metric: str) -> str:
    """Spells a metric for the start of a title."""
    name = metric_name(metric)
    return name.capitalize() if name.islower() else name


def show_evaluation(console: TextConsole, scores: Scores, result: Result, split: str) -> None:
    """Prints what `evaluate` found for the model of the run that has this `result`."""
    show_classes(console, scores, result.classes, split)
    title = "Accuracy  " if result.task == "multiclass" else "Scored    "
    show_scores(console, title, scores, result.metric)
    show_recalls(console, len(title), scores, result.classes)
    if not isinstance(scores, Evaluation):
        return
    if scores.left_out:
        left_out = counted(scores.left_out, "image")
        console.say(f"Left out  {left_out} that the run trained or validated on")
    if scores.unfamiliar:
        console.note(describe_unfamiliar(scores.unfamiliar, scores.count))
    for note in scores.notes:
        console.note(note)


def show_classes(console: TextConsole, scores: Scores, classes: list[str], split: str) -> None:
    """Prints precision and recall by class, then the confusion matrix or the commonest mistakes."""
    if scores.per_output:
        headers, cells = output_rows(scores, classes)
        table = rich_table(headers, cells[:_MAX_CLASSES])
        if (more := len(cells) - _MAX_CLASSES) > 0:
            table.add_row(f"and {more:,} better ones", style="dim")
        console.show(table)
        return
    by_class, is_cut = class_scores(scores, classes), len(classes) > _MAX_CLASSES
    title = "Weakest classes" if is_cut else "Class"
    table = rich_table((title, ">Precision", ">Recall", f">{split.title()} images"))
    for row in weakest_first(by_class)[:_MAX_CLASSES] if is_cut else by_class:
        table.add_row(row.name, percent(row.precision), percent(row.recall), f"{row.images:,}")
    console.show(table)
    matrix = _matrix(scores.confusion, classes) if scores.confusion and not is_cut else None
    unlimited = console.options.update_width(10**4)
    if matrix and console.measure(matrix, options=unlimited).maximum <= console.width:
        console.print(matrix)
    elif confusions := commonest_confusions(scores, classes, _MAX_CONFUSIONS):
        rows = ((truth, predicted, f"{images:,}") for truth, predicted, images in confusions)
        console.print(rich_table(("True class", "Taken for", ">Images"), rows))
    console.line()


def _matrix(confusion: list[list[int]], classes: list[str]) -> Table:
    """Builds the confusion matrix. Long names would not fit over the columns, so get numbers."""
    is_short = max(map(len, classes)) <= 4
    heads = classes if is_short else [f"({number})" for number in range(1, len(classes) + 1)]
    table = rich_table(("True \\ answer", *(f">{head}" for head in heads)))
    table.padding = (0, 0, 0, 1)
    for truth, (name, row) in enumerate(zip(classes, confusion, strict=True)):
        cells = (
            Text(str(images or "."), "bold" if column == truth else "red" if images else "dim")
            for column, images in enumerate(row)
        )
        table.add_row(name if is_short else f"{heads[truth]} {name}", *cells)
    return table


def learning_curves(history: Sequence[Epoch], width: int, metric: Metric = "accuracy") -> Table:
    """Draws the loss and one metric of two or more epochs, side by side if they fit."""
    across = 2 if width >= 2 * (_MARGIN + 20) else 1
    columns = max(8, min(_MAX_COLUMNS, width // across - _MARGIN - 2))
    ticks = ".3g" if metric == "r2" else ".1%"
    charts = _chart(history, "loss", ".3g", columns), _chart(history, metric, ticks, columns)
    grid = Table.grid(padding=(0, 2))
    for first in range(0, 2, across):
        grid.add_row(*charts[first : first + across])
    return grid


def curves(history: Sequence[Epoch], metric: Metric) -> dict[str, list[float]]:
    """Returns a metric by epoch for "train" and for "validation", where it was recorded."""
    found = {
        "train": [getattr(epoch, f"train_{metric}", None) for epoch in history],
        "validation": [epoch.value(metric) for epoch in history],
    }
    return {split: cast("list[float]", each) for split, each in found.items() if None not in each}


def _chart(history: Sequence[Epoch], metric: Metric, tick_format: str, columns: int) -> Text:
    from plotille import Canvas  # Only `show` needs it, and it takes 11 ms to import.

    if not (series := curves(history, metric)):
        return Text()
    low, high = min(map(min, series.values())), max(map(max, series.values()))
    # A character has 2x4 dots. The canvas ends one dot past its last, which is thus put at 1.
    canvas = Canvas(columns, _ROWS, xmax=1 + 1 / (2 * columns - 1), ymax=1 + 1 / (4 * _ROWS - 1))
    xs = [index / (len(history) - 1) for index in range(len(history))]
    for split, values in series.items():
        ys = (1 - (high - value) / (high - low or 1) for value in values)
        for start, end in pairwise(zip(xs, ys, strict=True)):
            canvas.line(*start, *end, color=_STYLES[split])
    legend = ((f"  {split}", _STYLES[split]) for split in series)
    text = Text.assemble((f"{heading(metric):>{_MARGIN - 2}}", "bold"), *legend, "\n")
    ticks = [format(high, tick_format), *[""] * (_ROWS - 2), format(low, tick_format)]
    for tick, dots in zip(ticks, canvas.plot().splitlines(), strict=True):
        text.append(f"{tick:>{_MARGIN - 2}} │", "dim")
        text.append(Text.from_ansi(dots.replace(_BLANK_BRAILLE, " "))).append("\n")
    last = f"epoch {len(history)}"
    return text.append(f"{'':{_MARGIN}}1{last:>{columns - 1}}", "dim")
