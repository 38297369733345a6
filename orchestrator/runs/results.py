"""A run's result, gathered from its records."""

from collections.abc import Iterable

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import History, Result, Scores, Span, Status, Trial, TrialSummary
from orchestrator.spec.train import Constant, Metric, TrainSpec


def read_result(folder: RunFolder) -> Result:
    """The stored result or, for a run that is under way or was killed, the result so far."""
    stored = folder.stored_result()
    return stored or gather_result(folder, "running" if folder.is_running() else "interrupted")


def gather_result(
    folder: RunFolder, status: Status, *, test: Scores | None = None, error: str | None = None
) -> Result:
    spec, manifest = folder.spec, folder.manifest()
    trials = folder.trials()
    winner = best_trial(trials, spec.train.metric)
    history = winner.history if winner else folder.history()
    return Result(
        name=spec.name,
        status=status,
        error=error,
        notes=[] if spec.tune else _notes(spec.train, manifest.schedules, history, status),
        started=manifest.attempts[0].started,
        metric=spec.train.metric,
        parameters=(winner and winner.parameters) or manifest.outline.parameters,
        classes=manifest.outline.data.classes,
        best_epoch=history.best_epoch,
        validation=history.validation,
        test=test,
        history=history.epochs,
        best_trial=winner.id if winner else None,
        trials=[_summarise(trial, status) for trial in trials] if spec.tune else None,
    )


def rank_trials(trials: Iterable[Trial], metric: Metric) -> list[Trial]:
    """Best first. Trials that failed, or have no score yet, come last."""

    def rank(trial: Trial) -> tuple[bool, tuple[float, ...], int]:
        best = trial.history.best
        return trial.status != "failed", best.rank(metric) if best else (), -trial.id

    return sorted(trials, key=rank, reverse=True)


def best_trial(trials: Iterable[Trial], metric: Metric) -> Trial | None:
    ended = (trial for trial in trials if trial.status in ("finished", "stopped"))
    return next(iter(rank_trials(ended, metric)), None)


def _summarise(trial: Trial, run_status: Status) -> TrialSummary:
    was_cut_off = trial.status == "running" and run_status != "running"
    best = trial.history.best
    return TrialSummary(
        id=trial.id,
        status="interrupted" if was_cut_off else trial.status,
        params=trial.params,
        epochs=len(trial.history.epochs),
        val_accuracy=best.val_accuracy if best else None,
        error=trial.error,
    )


def _notes(train: TrainSpec, schedules: list[Span], history: History, status: Status) -> list[str]:
    notes = [
        f"From epoch {span.first_epoch}, a new {train.schedule.name} schedule was planned to "
        f"epoch {span.last_epoch}, with a highest rate of {train.optimizer.lr:g}."
        for span in schedules[1:]
    ]
    done, planned = len(history.epochs), schedules[-1].last_epoch
    if status == "finished" and done < planned:
        note = f"Early stopping ended the run after epoch {done} of {planned}."
        if not isinstance(train.schedule, Constant):
            note += (
                f" The rate had not finished decaying: it was at "
                f"{history.epochs[-1].lr / train.optimizer.lr:.0%} of its highest. "
                f"Try train.epochs: {done}, so that the whole schedule runs."
            )
        notes.append(note)
    return notes
