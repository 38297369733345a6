"""A score, and how it is made up of the classes."""

from rich.table import Table
from rich.text import Text

from orchestrator.reporting.console import TextConsole, counted, new_table, percent
from orchestrator.runs.records.training import Scores
from orchestrator.runs.statistics import class_scores, commonest_confusions, interval, weakest_first
from orchestrator.spec.train import Metric

_MOST_CLASSES = 20
_MOST_CONFUSIONS = 10


def describe_scores(scores: Scores, metric: Metric) -> tuple[tuple[str, str], str]:
    wrong = round(scores.count * (1 - scores.accuracy))
    details = f"  {wrong:,} of {counted(scores.count, 'image')} wrong, loss {scores.loss:.4f}"
    if metric == "balanced_accuracy":
        details += f", balanced accuracy {percent(scores.balanced_accuracy)}"
    return (
        percent(scores.accuracy),
        "bold",
    ), f"{details}; 95% interval {describe_interval(interval(scores))}"


def describe_interval(bounds: tuple[float, float] | None) -> str:
    return f"{100 * bounds[0]:.2f} to {bounds[1]:.2%}" if bounds else "-"


def show_classes(console: TextConsole, scores: Scores, classes: list[str], split: str) -> None:
    each, is_cut = class_scores(scores, classes), len(classes) > _MOST_CLASSES
    table = new_table(
        "Weakest classes" if is_cut else "Class",
        ">Precision",
        ">Recall",
        f">{split.title()} images",
    )
    for row in weakest_first(each)[:_MOST_CLASSES] if is_cut else each:
        table.add_row(row.name, percent(row.precision), percent(row.recall), f"{row.images:,}")
    console.show(table)
    matrix = _matrix(scores.confusion, classes) if scores.confusion and not is_cut else None
    if (
        matrix
        and console.measure(matrix, options=console.options.update_width(10**4)).maximum
        <= console.width
    ):
        console.print(matrix)
    elif confusions := commonest_confusions(scores, classes, _MOST_CONFUSIONS):
        table = new_table("True class", "Taken for", ">Images")
        for truth, answer, images in confusions:
            table.add_row(truth, answer, f"{images:,}")
        console.print(table)
    console.line()


def _matrix(confusion: list[list[int]], classes: list[str]) -> Table:
    """Long names would not fit over the columns, so those are numbered."""
    is_short = max(map(len, classes)) <= 4
    heads = classes if is_short else [f"({number})" for number in range(1, len(classes) + 1)]
    table = new_table("True \\ answer", *(f">{head}" for head in heads))
    table.padding = (0, 0, 0, 1)
    for truth, (name, row) in enumerate(zip(classes, confusion, strict=True)):
        cells = (
            Text(str(images or "."), "bold" if answer == truth else "red" if images else "dim")
            for answer, images in enumerate(row)
        )
        table.add_row(name if is_short else f"{heads[truth]} {name}", *cells)
    return table
