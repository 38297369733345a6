"""Works out a run's result from its records: the best epoch, the best trials and the notes."""

import json
import math
from collections.abc import Iterable, Iterator

from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result, ScheduleSpan, Status
from orchestrator.runs.records.search import Trial, TrialSummary
from orchestrator.runs.records.training import History
from orchestrator.spec.root import EpochOverride, Spec
from orchestrator.spec.space import distinct_trials, spec_at, trial_spec
from orchestrator.spec.train import Constant, Metric
from orchestrator.storage.locations import Location, read_chunks
from orchestrator.storage.locks import has_writer

DERIVED_FILES = ("model.onnx", "model.pt2", "report.html")
_MODEL_FIELDS = ("best_trial", "members", "best_epoch", "validation", "history", "parameters")
# A safetensors file begins with the length of its JSON header, which the format limits.
_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 100_000_000


def read_result(folder: RunFolder) -> Result:
    """Returns the stored result or, if the run is under way or was killed, the result so far."""
    stored = folder.stored_result()
    if stored is None:
        return gather_result(folder, "running" if has_writer(folder.path) else "interrupted")
    if stored.status == "finished":
        return stored
    # Earlier releases could name a model here whose weights are not the ones that were saved.
    now = gather_result(folder, stored.status)
    return stored.model_copy(update={field: getattr(now, field) for field in _MODEL_FIELDS})


def gather_result(folder: RunFolder, status: Status, members: int | None = None) -> Result:
    """Builds a result, without the error and the test scores that only a run's end can add."""
    spec, manifest, trials = folder.spec, folder.manifest(), folder.trials()
    if status == "finished":
        winners = best_trials(
            trials, spec.train.chosen_metric, min(members or spec.winners, spec.winners)
        )
    else:
        winners = [best] if (best := best_saved_trial(folder, trials)) else []
    # If every trial failed, the first one's findings say why.
    history = (winners or trials)[0].history if trials else folder.history()
    if trials and not winners:
        history = History(findings=history.findings)
    if not spec.has_trials:
        if status != "finished":
            history = matching_weights(history, folder.checkpoint_file)
        notes = _training_notes(spec, manifest.schedules, history, status)
    elif status == "finished":
        notes = list(_search_notes(folder, trials, winners))
    else:
        is_partial = spec.ensemble > 1 and winners
        notes = ["Until the ensemble finishes, its best trial is its model."] if is_partial else []
    if status == "finished" and spec.data.test and (earlier := manifest.earlier_test_scores):
        times = "twice" if earlier == 1 else f"{earlier + 1} times"
        notes.append(
            f"The test set was scored more than once ({times}), as the run was extended. If an "
            f"earlier test score led you to extend it, this one may be too optimistic."
        )
    scored = ["validation", "test"] if spec.data.test else ["validation"]
    notes += manifest.outline.data.left_out_notes(*scored, over_folds=spec.data.open_folds > 1)
    if restarts := sum(attempt.restarts for attempt in manifest.attempts):
        times = "once" if restarts == 1 else f"{restarts} times"
        notes.append(f"A worker was lost {times}; training went on from the last checkpoint.")
    if status == "finished" and len(manifest.attempts) > 1:
        made = (name for name in DERIVED_FILES if (folder.path / name).exists())
        notes += [f"{name} is from before the run was resumed; write it again." for name in made]
    networks_per_trial = spec.ensemble // spec.winners if status == "finished" else 1
    parameters = networks_per_trial * sum(each.parameters or 0 for each in winners)
    return Result(
        name=spec.name,
        status=status,
        notes=notes,
        diagnosis=history.findings,
        started=manifest.attempts[0].started,
        task=manifest.outline.data.task,
        metric=spec.train.chosen_metric,
        parameters=parameters or manifest.outline.parameters,
        classes=manifest.outline.data.classes,
        best_epoch=history.best_epoch,
        validation=history.validation,
        history=history.epochs,
        best_trial=winners[0].id if winners else None,
        members=[each.id for each in winners] if spec.winners > 1 else None,
        trials=[_summarise(trial, status) for trial in trials] if spec.has_trials else None,
        epochs_saved=sum(trial.epochs_saved for trial in trials) if spec.tune else None,
    )


def rank_trials(trials: Iterable[Trial], metric: Metric) -> list[Trial]:
    """Sorts trials with the best first. Those that failed, or have no score yet, come last.

    Some folds are easier than others, so a trial that has been through more of them comes first.
    """

    def rank(trial: Trial) -> tuple[bool, tuple[float, ...], int]:
        if (score := trial.score) is None:
            return trial.status != "failed", (), -trial.id
        objective, tie_break = score.rank(metric)
        handicap = trial.stage.handicap if trial.stage else 0
        standing = len(trial.fold_scores), objective - handicap, tie_break
        return trial.status != "failed", standing, -trial.id

    return sorted(trials, key=rank, reverse=True)


def best_trials(trials: Iterable[Trial], metric: Metric, count: int) -> list[Trial]:
    """Returns the best `count` of the trials that have ended without failing."""
    ended = (trial for trial in trials if trial.status in ("finished", "stopped"))
    return rank_trials(ended, metric)[:count]


def best_saved_trial(folder: RunFolder, trials: Iterable[Trial]) -> Trial | None:
    """Finds the best trial whose weights are on disk, in a search that has not finished.

    Trials that are still open count too, as all of a population's trials are open until its end.
    """

    def as_saved(trial: Trial) -> Trial:
        if trial.status != "running" or trial.later_folds:
            return trial
        history = matching_weights(trial.history, folder.trial(trial.id).weights_file)
        return trial.model_copy(update={"history": history})

    candidates = (as_saved(trial) for trial in trials if trial.status != "failed")
    for trial in rank_trials(candidates, folder.spec.train.chosen_metric):
        if trial.history.validation and folder.trial(trial.id).weights_file.exists():
            return trial
    return None


def _summarise(trial: Trial, run_status: Status) -> TrialSummary:
    was_cut_off = trial.status == "running" and run_status != "running"
    best = trial.score
    return TrialSummary(
        id=trial.id,
        status="interrupted" if was_cut_off else trial.status,
        params=trial.params,
        epochs=trial.epochs_trained,
        val_accuracy=best.val_accuracy if best else None,
        val_metrics=best.val_metrics if best else {},
        error=trial.error,
        reason=trial.reason,
    )


def spec_of_trial(spec: Spec, trial: Trial) -> Spec:
    """Returns the spec, with no search in it, that trains this trial's model."""
    plain = _with_values_of(spec, trial)
    # Only the file that spec.yaml names has been checked for trust.
    stages = [plain, *(spec_at(plain, change.epoch) for change in plain.changes)]
    if any(each.model.module not in (None, spec.model.module) for each in stages):
        raise InputError(f"trial {trial.id} names another model.module than the run's spec")
    return plain


def _with_values_of(spec: Spec, trial: Trial) -> Spec:
    if trial.is_own or not trial.lineage:
        return trial_spec(spec, {} if trial.is_own else trial.params)
    first, *later = trial.lineage
    changes = [EpochOverride(epoch=stage.epoch, set=stage.params) for stage in later]
    return trial_spec(spec, first.params).model_copy(update={"changes": changes})


def _search_notes(folder: RunFolder, trials: list[Trial], winners: list[Trial]) -> Iterator[str]:
    spec, ended_by = folder.spec, folder.search_state().ended_by
    if len(winners) < spec.winners:
        size = f"{len(winners)} of {spec.ensemble} members"
        yield f"The ensemble has {size}; the rest failed or made it worse."
    if spec.is_ensemble_of_folds:
        yield "The validation scores are out-of-fold: one member of the ensemble scored each image."
    elif spec.folds_per_trial > 1:
        yield (
            "The trials were ranked by their mean over the folds. The model and its scores are "
            f"those of fold 1; ensemble: {spec.folds_per_trial} would keep the models of all folds."
        )
    if auto := (plan := folder.manifest().outline).auto:
        yield from (f"A candidate was left out: {why}" for why in auto.missing_weights)
        if auto.validation_images < (held_out := plan.data.count("validation")):
            used = f"{auto.validation_images:,} of the {held_out:,} validation images"
            yield f"To save time, the trials were compared on {used}."
    if (tune := spec.tune) is None:
        return
    if ended_by:
        section = "tune" if getattr(tune, ended_by) else "train"
        yield f"The search ended as it reached its {ended_by} ({section}.{ended_by})."
    if tune.target and ended_by != "target":
        yield f"No trial reached the target of {tune.target:g}."
    points = math.prod(map(len, tune.grid.values()))
    if len(trials) < min(points + 1, distinct_trials(spec, tune)) and tune.grid:
        yield f"Not all of the grid's {points:,} points were tried."


def _training_notes(
    spec: Spec, schedules: list[ScheduleSpan], history: History, status: Status
) -> list[str]:
    train = spec.train
    notes = [
        f"From epoch {span.first_epoch}, a new {train.schedule.name} schedule was planned to "
        f"epoch {span.last_epoch}, with a highest learning rate of {train.optimizer.lr:g}."
        if span.first_epoch <= span.last_epoch
        else f"The run was ended after epoch {span.last_epoch}, before its schedule was through."
        for span in schedules[1:]
    ]
    if history.uncaptured:
        notes.append(f"The step ran without a CUDA graph, which is slower: {history.uncaptured}")
    done, planned = len(history.epochs), schedules[-1].last_epoch
    if late := [change.epoch for change in spec.changes if change.epoch > planned]:
        notes.append(f"The changes from epoch {min(late)} on come after the last epoch.")
    if status == "finished" and (steps := history.ended_at_step) not in (None, train.steps):
        fitted = f"train.time allowed {steps:,} steps, and the schedule was fitted to them."
        notes.append(fitted if steps else "train.time allowed only the head to be fitted.")
    if status == "finished" and done < planned and history.stopped_by:
        notes.append(f"{history.stopped_by} stopped the run after epoch {done} of {planned}.")
    elif status == "finished" and done < planned and history.ended_at_step is None:
        note = f"Early stopping ended the run after epoch {done} of {planned}."
        if not isinstance(train.schedule, Constant):
            note += (
                f" The learning rate had not finished decaying: it was at "
                f"{history.epochs[-1].lr / train.optimizer.lr:.0%} of its highest. "
                f"Try train.epochs: {done}, so that the whole schedule runs."
            )
        notes.append(note)
    return notes


def matching_weights(recorded: History, weights: Location) -> History:
    """Corrects a history so that its best epoch is the one whose weights are in this file.

    The two are written one after the other, so they can differ in a run that has not finished.
    """
    try:
        saved = History.model_validate_json(json.loads(_header(weights))["__metadata__"]["history"])
    except (OSError, ValueError, KeyError, TypeError):
        return recorded  # Using the model reports a missing or damaged file; showing need not.
    if recorded.epochs[: len(saved.epochs)] != saved.epochs:
        return saved
    best = {"best_epoch": saved.best_epoch, "validation": saved.validation}
    return recorded.model_copy(update=best)


def _header(file: Location) -> bytes:
    """Reads the JSON header of a safetensors file, without loading the weights."""
    start = bytearray()
    for chunk in read_chunks(file):
        start += chunk
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if length > _MAX_HEADER_BYTES:
            break
        if len(start) >= _LENGTH_BYTES + length:
            return bytes(start[_LENGTH_BYTES : _LENGTH_BYTES + length])
    raise ValueError(f"{file} has no header")
