"""Epochs, trials and runs as tables and lines."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table

from orchestrator.reporting.console import duration, long_table, new_table, percent, setting, status
from orchestrator.runs.comparison import metric_name
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import Epoch
from orchestrator.spec.train import Metric
from orchestrator.storage.locations import Location

MOST_TRIALS_LISTED = 12
_MOST_EPOCHS_LISTED = 30
_MOST_REMARK_LETTERS = 48


def epoch_line(epoch: Epoch, last_epoch: int, images: int) -> str:
    return (
        f"Epoch {epoch.epoch:>{len(str(last_epoch))}}/{last_epoch}  "
        f"loss {epoch.train_loss:.4f}  val loss {epoch.val_loss:.4f}  "
        f"val {percent(epoch.val_accuracy)}  "
        f"{duration(epoch.seconds)}  {images / epoch.seconds:,.0f} images/s"
    )


def history_table(result: Result) -> Table:
    table = new_table(
        ">Epoch", ">Loss", ">Accuracy", ">Val loss", ">Val accuracy", ">Rate", ">Time"
    )
    stride = math.ceil(len(result.history) / _MOST_EPOCHS_LISTED)
    always = (1, result.best_epoch, len(result.history))
    for epoch in (e for e in result.history if e.epoch % stride == 0 or e.epoch in always):
        table.add_row(
            str(epoch.epoch),
            f"{epoch.train_loss:.4f}",
            percent(epoch.train_accuracy),
            f"{epoch.val_loss:.4f}",
            percent(epoch.val_accuracy),
            f"{epoch.lr:.2g}",
            duration(epoch.seconds),
            style="bold" if epoch.epoch == result.best_epoch else None,
        )
    return table


def trial_line(trial: Trial) -> str:
    best = trial.history.best
    outcome = trial.error or f"val {percent(best.val_accuracy if best else None)}"
    after = f" after epoch {len(trial.history.epochs)}" if trial.history.epochs else ""
    return f"Trial {trial.id} {trial.status}{after}: {outcome}  ({describe_params(trial.params)})"


def describe_params(params: dict[str, Any]) -> str:
    named = zip(short_names(list(params)), params.values(), strict=True)
    return ", ".join(f"{name} {setting(value)}" for name, value in named)


def leaderboard(ranked: Sequence[Trial], metric: Metric, *, is_live: bool) -> Table:
    headers, rows = leaderboard_rows(ranked[:MOST_TRIALS_LISTED], metric, is_live=is_live)
    table = new_table(*headers)
    for number, state, *rest in rows:
        table.add_row(number, status(state), *rest)
    if len(ranked) > MOST_TRIALS_LISTED:
        table.add_row("", f"and {len(ranked) - MOST_TRIALS_LISTED} more", style="dim")
    return table


def leaderboard_rows(
    ranked: Sequence[Trial], metric: Metric, *, is_live: bool, in_full: bool = False
) -> tuple[list[str], list[list[str]]]:
    paths = list(dict.fromkeys(path for trial in ranked[:2] for path in trial.params))
    extra = [] if metric == "accuracy" else [f">Val {metric_name(metric)}"]
    named = (f">{name}" for name in short_names(paths))

    def row(trial: Trial) -> list[str]:
        best = trial.history.best
        return [
            str(trial.id),
            "interrupted" if trial.status == "running" and not is_live else trial.status,
            str(len(trial.history.epochs)),
            percent(best.val_accuracy if best else None),
            *(f"{abs(best.objective(metric)):.4f}" if best else "-" for _ in extra),
            *(setting(trial.params.get(path, "-")) for path in paths),
            trial.error if in_full and trial.error else remark(trial),
        ]

    headers = [">Trial", "Status", ">Epochs", ">Val accuracy", *extra, *named, "Note"]
    return headers, list(map(row, ranked))


def remark(trial: Trial) -> str:
    own = "the spec's own values" if trial.is_own else None
    retried = f"tried {trial.retries + 1} times" if trial.retries else None
    why = textwrap.shorten(trial.error or trial.reason or "", _MOST_REMARK_LETTERS)
    return "; ".join(filter(None, (own, retried, why)))


def short_names(paths: list[str]) -> list[str]:
    """The shortest ending of each path that names it and no other."""

    def shorten(path: str) -> str:
        steps = path.split(".")
        endings = (".".join(steps[start:]) for start in reversed(range(1, len(steps))))
        for ending in endings:
            is_unique = sum(other.endswith(f".{ending}") for other in paths) == 1
            if is_unique and not ending.isdecimal() and ending != "name":
                return ending
        return path

    return [shorten(path) for path in paths]


def runs_table(runs: Iterable[tuple[Location, Result]]) -> str:
    rows = (
        (
            str(path),
            result.status,
            str(len(result.history)) if result.trials is None else f"{len(result.trials)} trials",
            percent(result.validation.accuracy if result.validation else None),
            percent(result.test.accuracy if result.test else None),
            f"{result.started.astimezone():%Y-%m-%d %H:%M}",
        )
        for path, result in runs
    )
    return long_table(("Run", "Status", ">Epochs", ">Validation", ">Test", "Started"), rows)
