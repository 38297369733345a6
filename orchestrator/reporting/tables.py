"""Formats epochs, trials and runs, for both the console and the HTML report."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table

from orchestrator.reporting.console import (
    duration,
    percent,
    plain_table,
    rich_table,
    score,
    setting,
    status,
)
from orchestrator.runs.comparison import metric_name
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import Epoch, Scores
from orchestrator.spec.data import TaskName
from orchestrator.spec.train import METRICS, Metric
from orchestrator.storage.locations import Location

MAX_TRIALS_LISTED = 12
_MAX_EPOCHS_LISTED = 30
_MAX_NOTE_LENGTH = 48


def epoch_number(epoch: int, last_epoch: int | None) -> str:
    """Formats an epoch as 3/10, or alone if only the time decides which is the last."""
    return f"{epoch:>{len(str(last_epoch))}}/{last_epoch}" if last_epoch else str(epoch)


def epoch_line(epoch: Epoch, last_epoch: int | None, images: int) -> str:
    """Formats the line that is printed when an epoch ends."""
    return (
        f"Epoch {epoch_number(epoch.epoch, last_epoch)}  "
        f"loss {epoch.train_loss:.4f}  val loss {epoch.val_loss:.4f}  "
        f"val {_describe_validation(epoch)}  "
        f"{duration(epoch.seconds)}  {(epoch.images or images) / epoch.seconds:,.0f} images/s"
    )


def _describe_validation(epoch: Epoch | None) -> str:
    if epoch is None or epoch.val_accuracy is not None:
        return percent(epoch.val_accuracy if epoch else None)
    metrics = epoch.val_metrics.items()
    return ", ".join(f"{metric_name(each)} {score(value, each)}" for each, value in metrics)


def _shown_metrics(task: TaskName, metric: Metric) -> list[Metric]:
    """Returns the task's main metric, and the one that chooses the model if that is another."""
    return list(dict.fromkeys((METRICS[task][0], metric)))


def history_table(result: Result) -> Table:
    """Builds the table of epochs. A long run shows only some, and always its best."""
    metrics = [each for each in _shown_metrics(result.task, result.metric) if each != "loss"]
    training = [">Accuracy"] if result.task == "multiclass" else []
    validation = (f">Val {metric_name(each)}" for each in ("loss", *metrics))
    table = rich_table((">Epoch", ">Loss", *training, *validation, ">LR", ">Time"))
    stride = math.ceil(len(result.history) / _MAX_EPOCHS_LISTED)
    always = (1, result.best_epoch, len(result.history))
    for epoch in (e for e in result.history if e.epoch % stride == 0 or e.epoch in always):
        table.add_row(
            str(epoch.epoch),
            f"{epoch.train_loss:.4f}",
            *(percent(epoch.train_accuracy) for _ in training),
            f"{epoch.val_loss:.4f}",
            *(score(epoch.value(each), each) for each in metrics),
            f"{epoch.lr:.2g}",
            duration(epoch.seconds),
            style="bold" if epoch.epoch == result.best_epoch else None,
        )
    return table


def trial_line(trial: Trial) -> str:
    """Formats the line that is printed when a trial ends."""
    outcome = trial.error or f"val {_describe_validation(trial.score)}"
    after = f" after epoch {len(trial.history.epochs)}" if trial.history.epochs else ""
    after = f" after fold {trial.fold}" if trial.later_folds else after
    params = describe_params(trial.shown_params)
    return f"Trial {trial.id} {trial.status}{after}: {outcome}  ({params})"


def describe_params(params: dict[str, Any]) -> str:
    """Formats a trial's hyperparameters on one line."""
    named = zip(short_names(list(params)), params.values(), strict=True)
    return ", ".join(f"{name} {setting(value)}" for name, value in named)


def leaderboard(ranked: Sequence[Trial], task: TaskName, metric: Metric, *, is_live: bool) -> Table:
    """Builds the table of the best trials. Unless `is_live`, open ones count as interrupted."""
    headers, rows = leaderboard_rows(ranked[:MAX_TRIALS_LISTED], task, metric, is_live=is_live)
    table = rich_table(headers, ((number, status(state), *rest) for number, state, *rest in rows))
    if len(ranked) > MAX_TRIALS_LISTED:
        table.add_row("", f"and {len(ranked) - MAX_TRIALS_LISTED} more", style="dim")
    return table


def leaderboard_rows(
    ranked: Sequence[Trial], task: TaskName, metric: Metric, *, is_live: bool, in_full: bool = False
) -> tuple[list[str], list[list[str]]]:
    """Returns the leaderboard's headers and cells. `in_full` keeps error messages whole."""
    paths = list(dict.fromkeys(path for trial in ranked[:2] for path in trial.shown_params))
    metrics = _shown_metrics(task, metric)
    named = (f">{name}" for name in short_names(paths))

    def row(trial: Trial) -> list[str]:
        best = trial.score
        return [
            str(trial.id),
            "interrupted" if trial.status == "running" and not is_live else trial.status,
            str(trial.epochs_trained),
            *(score(best.value(each) if best else None, each) for each in metrics),
            *(setting(trial.shown_params.get(path, "-")) for path in paths),
            trial.error if in_full and trial.error else _trial_note(trial),
        ]

    scores = (f">Val {metric_name(each)}" for each in metrics)
    headers = [">Trial", "Status", ">Epochs", *scores, *named, "Note"]
    return headers, list(map(row, ranked))


def _trial_note(trial: Trial) -> str:
    own = "the spec's own values" if trial.is_own else None
    retried = f"tried {trial.retries + 1} times" if trial.retries else None
    why = textwrap.shorten(trial.error or trial.reason or "", _MAX_NOTE_LENGTH)
    folds = f"mean of {count} folds" if (count := len(trial.fold_scores)) > 1 else None
    return "; ".join(filter(None, (own, folds, retried, why)))


def short_names(paths: list[str]) -> list[str]:
    """Shortens each dotted path to the shortest ending that no other path has."""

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
    """Formats the table that `list` prints."""
    rows = (
        (
            str(path),
            result.status,
            str(len(result.history)) if result.trials is None else f"{len(result.trials)} trials",
            _main_score(result.validation, result.task),
            _main_score(result.test, result.task),
            f"{result.started.astimezone():%Y-%m-%d %H:%M}",
        )
        for path, result in runs
    )
    return plain_table(("Run", "Status", ">Epochs", ">Validation", ">Test", "Started"), rows)


def _main_score(scores: Scores | None, task: TaskName) -> str:
    main = METRICS[task][0]
    name = f"{metric_name(main)} " if scores and task != "multiclass" else ""
    return name + score(scores.value(main) if scores else None, main)
