"""Formats a comparison of runs, for both the console and the HTML report."""

from collections.abc import Iterator
from pathlib import PurePath

from orchestrator.reporting.console import (
    TextConsole,
    counted,
    duration,
    percent,
    rich_table,
    score,
    setting,
)
from orchestrator.reporting.scores import describe_interval
from orchestrator.runs.comparison import Comparison, ComparisonRow, metric_name
from orchestrator.runs.paired import Gap
from orchestrator.runs.records.training import as_objective
from orchestrator.runs.spec_rows import SpecRow, Spread
from orchestrator.spec.train import METRICS, Metric

Cells = tuple[str, ...]


def show_comparison(
    console: TextConsole, comparison: Comparison, *, is_brief: bool = False
) -> None:
    """Prints the ranking, the values that differ between the specs, and the notes.

    A brief one, at the end of a sweep, names each run without its path, and has no values.
    """
    for title, headers, rows in rankings(comparison, is_brief=is_brief):
        console.say(title)
        console.show(rich_table(headers, rows))
    if not is_brief and (differences := difference_rows(comparison)):
        ranks = (f"#{rank}" for rank in range(1, len(differences[0])))
        console.print(rich_table(("Spec", *ranks), differences))
        console.line()
    if verdict := describe_published(comparison):
        console.say(verdict)
    for note in comparison.notes:
        if not (is_brief and "within noise" in note):  # The table has said it.
            console.note(note)


def rankings(
    comparison: Comparison, *, is_brief: bool = False
) -> Iterator[tuple[str, Cells, list[Cells]]]:
    """Yields the title, headers and rows of the runs' table, and then of the specs' if any."""
    metric, tables = metric_name(comparison.metric), {}
    if not (is_brief and comparison.specs):
        tables[f"Ranked by validation {metric}"] = _of_runs(comparison, is_brief)
    if comparison.specs:
        title = f"Ranked by mean validation {metric}, with the standard deviation"
        tables[title] = _of_specs(comparison)
    unused = () if _published(comparison) else (">Published",)
    for title, (headers, rows) in tables.items():
        shown = [index for index, name in enumerate(headers) if name and name not in unused]
        first, *others = (tuple(row[index] for index in shown) for row in (headers, *rows))
        yield title, first, others


def difference_rows(comparison: Comparison) -> list[Cells]:
    """Returns a row for each setting that differs, with its value in each row of the last table."""
    ranked = comparison.specs or comparison.entries
    return [
        (path, *(setting(each.values[path], in_full=True) for each in ranked))
        for path in ranked[0].values
    ]


def describe_published(comparison: Comparison) -> str | None:
    """Says how many specs reach the test score that they name, or gives None if none names one."""
    if not (pairs := _published(comparison)):
        return None
    main = METRICS[comparison.task][0]
    reached = sum(
        ours is not None and as_objective(round(ours, 9), main) >= as_objective(theirs, main)
        for ours, theirs in pairs
    )
    return f"The published test score is reached by {reached} of {counted(len(pairs), 'spec')}."


def _published(comparison: Comparison) -> list[tuple[float | None, float]]:
    """Returns our test score and the published one, for each row that has the latter."""
    pairs = [(row.test.mean if row.test else None, row.published) for row in comparison.specs]
    pairs = pairs or [(entry.test_score, entry.published) for entry in comparison.entries]
    return [(ours, theirs) for ours, theirs in pairs if theirs is not None]


def _of_runs(comparison: Comparison, is_brief: bool) -> tuple[Cells, list[Cells]]:
    metric, main = comparison.metric, METRICS[comparison.task][0]
    adds_accuracy = comparison.task == "multiclass" and metric != "accuracy"
    validation, test = _score_headers(comparison)
    scores = validation, *[">Val accuracy"] * adds_accuracy, test, ">Published", ">95% interval"
    rows = [
        (
            str(rank),
            PurePath(entry.path).name if is_brief else entry.path,
            score(entry.validation_score, metric),
            *[percent(entry.validation_accuracy)] * adds_accuracy,
            score(entry.test_score, main),
            score(entry.published, main),
            describe_interval(entry.test_interval, main),
            f"{entry.parameters:,}",
            duration(entry.seconds),
            _entry_note(entry),
        )
        for rank, entry in enumerate(comparison.entries, start=1)
    ]
    return (">#", "Run", *scores, ">Parameters", ">Time", "Note"), rows


def _of_specs(comparison: Comparison) -> tuple[Cells, list[Cells]]:
    metric, main = comparison.metric, METRICS[comparison.task][0]

    def cells(rank: int, row: SpecRow) -> Cells:
        scores = _spread(row.validation, metric), _spread(row.test, main)
        gap = _describe_gap(row.gap, metric) if rank > 1 else ""
        return str(rank), row.name, str(len(row.paths)), *scores, score(row.published, main), gap

    behind = "Behind #1, with its 95% interval" if len(comparison.specs) > 1 else ""
    headers = ">#", "Spec", ">Runs", *_score_headers(comparison), ">Published", behind
    return headers, [cells(rank, row) for rank, row in enumerate(comparison.specs, start=1)]


def _score_headers(comparison: Comparison) -> tuple[str, str]:
    """Any metric but accuracy is named."""
    if comparison.metric == "accuracy":
        return ">Validation", ">Test"
    main = METRICS[comparison.task][0]
    return f">Val {metric_name(comparison.metric)}", f">Test {metric_name(main)}"


def _spread(spread: Spread | None, metric: Metric) -> str:
    if spread is None or spread.std is None:
        return score(spread.mean if spread else None, metric)
    return f"{score(spread.mean, metric)} ± {score(spread.std, metric).removesuffix('%')}"


def _describe_gap(gap: Gap | None, metric: Metric) -> str:
    if gap is None:
        return "not comparable"
    verdict = "real" if gap.is_real else "within noise"
    size, bounds = score(gap.size, metric), describe_interval(gap.interval, metric)
    return f"{verdict}: {size} ({bounds}) over {gap.pairs:,} {gap.paired_by}"


def _entry_note(entry: ComparisonRow) -> str:
    unfinished = entry.status if entry.status != "finished" else None
    other_data = None if entry.is_comparable else "not comparable"
    close = "within noise of #1" if entry.is_within_noise else None
    return "; ".join(filter(None, (unfinished, other_data, close)))
