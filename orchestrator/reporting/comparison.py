"""Runs side by side, in the terminal."""

from orchestrator.reporting.classes import describe_interval
from orchestrator.reporting.console import TextConsole, duration, new_table, percent, setting
from orchestrator.runs.comparison import Comparison, Entry, metric_name


def comparison_columns(comparison: Comparison) -> tuple[str, ...]:
    """A metric other than accuracy gets a column of its own, before the accuracies."""
    scores = [">Validation", ">Test"]
    if comparison.metric != "accuracy":
        scores = [f">Val {metric_name(comparison.metric)}", ">Val accuracy", ">Test accuracy"]
    return ">#", "Run", *scores, ">95% interval", ">Parameters", ">Time", "Note"


def comparison_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    def own_column(score: float | None) -> list[str]:
        if comparison.metric == "loss" and score is not None:
            return [f"{score:.4f}"]
        return [] if comparison.metric == "accuracy" else [percent(score)]

    return [
        (
            str(rank),
            entry.path,
            *own_column(entry.validation_score),
            percent(entry.validation_accuracy),
            percent(entry.test_accuracy),
            describe_interval(entry.test_interval),
            f"{entry.parameters:,}",
            duration(entry.seconds),
            _remark(entry),
        )
        for rank, entry in enumerate(comparison.entries, start=1)
    ]


def difference_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    entries = comparison.entries
    return [
        (path, *(setting(each.values[path], in_full=True) for each in entries))
        for path in entries[0].values
    ]


def show_comparison(console: TextConsole, comparison: Comparison) -> None:
    console.say(f"Ranked by validation {metric_name(comparison.metric)}")
    ranks = new_table(*comparison_columns(comparison))
    for row in comparison_rows(comparison):
        ranks.add_row(*row)
    console.show(ranks)
    differences = new_table("Spec", *(f"#{rank}" for rank in range(1, len(comparison.entries) + 1)))
    for row in difference_rows(comparison):
        differences.add_row(*row)
    if differences.rows:
        console.print(differences)
        console.line()
    for note in comparison.notes:
        console.note(note)


def _remark(entry: Entry) -> str:
    remarks = {
        entry.status: entry.status != "finished",
        "not comparable": not entry.is_comparable,
        "within noise of #1": entry.is_within_noise,
    }
    return "; ".join(text for text, applies in remarks.items() if applies)
