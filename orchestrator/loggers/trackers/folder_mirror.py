"""Reads a run folder, and sends a tracker whatever it does not have yet."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.loggers.trackers.base import Ending, Group, TrackedRun, Tracker, curve_values
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import Epoch, Scores
from orchestrator.runs.results import spec_of_trial
from orchestrator.spec.root import Spec
from orchestrator.spec.tune import Pbt
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import copy, stamp

_FINAL = ("finished", "stopped", "failed")
Announce = Callable[[int], None]
"""It is called before each call of the tracker, with the bytes that the call will upload."""


class Sent(Record):
    """What a tracker had of one run or trial when that last ended."""

    epochs: int = 0
    ending: str = ""


class SentRuns(Record):
    """The content of a file in trackers/. `runs` has the run itself as 0, and then its trials."""

    runs: dict[int, Sent] = {}  # noqa: RUF012  (Pydantic copies it)


@dataclass
class _OpenRun:
    run: TrackedRun
    epochs: int


class FolderMirror:
    """Keeps one tracker up to date with one run folder."""

    def __init__(self, folder: RunFolder, kind: str, tracker: Tracker, announce: Announce) -> None:
        self.folder, self.tracker, self.announce = folder, tracker, announce
        # Each destination has its own record, so another server or project gets the whole run.
        self.sent_file = folder.path / "trackers" / f"{kind}-{_digest(tracker.destination)}.json"
        self.sent = dict((read_record(self.sent_file, SentRuns) or SentRuns()).runs)
        self.open: dict[int, _OpenRun] = {}
        self.ended_at: tuple[str | None, str | None] | None = None

    def update(self, *, is_last: bool) -> None:
        """Sends what is new. In the last update, a run without a result counts as interrupted."""
        stamps = stamp(self.folder.result_file), stamp(self.folder.manifest_file)
        if stamps == self.ended_at:  # A sweep's runs are followed until the whole sweep ends.
            return
        folder = self.folder = RunFolder(self.folder.path)  # A resume may have changed the spec.
        # The result is written last, so whatever is read after it is complete.
        result, self.manifest = folder.stored_result(), folder.manifest()
        epochs = [] if folder.spec.has_trials else folder.history().epochs
        trial_ids, is_over = folder.trial_ids(), is_last or result is not None
        if self.manifest.sweep and not (result or epochs or trial_ids or self.open):
            return  # This member still waits for its turn.
        ending = _ending_of_run(result, len(trial_ids or epochs)) if is_over else None
        self._send(None, epochs, ending)
        unsent = [each for each in trial_ids if self.sent.get(each, Sent()).ending not in _FINAL]
        for trial in folder.trials(unsent):
            epochs = self._lasting_epochs(trial)
            ending = _ending_of_trial(trial) if is_over or trial.status != "running" else None
            if epochs or ending:
                self._send(trial, epochs, ending)
        self.ended_at = stamps if result and stamps[0] else None

    def _send(self, trial: Trial | None, epochs: list[Epoch], ending: Ending | None) -> None:
        number = trial.id if trial else 0
        sent, mark = self.sent.get(number, Sent()), ending and self._mark(trial, ending)
        if sent.ending == mark and number not in self.open:
            return
        # It is put back only on success. After a failure, the tracker is asked what it has.
        opened = self.open.pop(number, None) or self._open(trial, sent)
        if len(epochs) > opened.epochs:
            self.announce(0)
            self.tracker.log(opened.run, epochs, opened.epochs)
            opened.epochs = len(epochs)
            self.sent[number] = Sent(epochs=opened.epochs)
        if not (ending and mark):
            self.open[number] = opened
            return
        with tempfile.TemporaryDirectory() as name:
            has_model = trial is None and ending.status == "finished"
            self.announce(self._copy_model(Path(name)) if has_model else 0)
            self.tracker.close(opened.run, ending, Path(name) if has_model else None)
        self.sent[number] = Sent(epochs=opened.epochs, ending=mark)
        self.sent_file.parent.mkdir(exist_ok=True)
        write_record(self.sent_file, SentRuns(runs=self.sent), durable=False)

    def _mark(self, trial: Trial | None, ending: Ending) -> str:
        """Tells one ending from the next. Only a trial that has ended can never go on."""
        is_final = trial and trial.status != "running"
        return ending.status if is_final else f"{ending.status} {len(self.manifest.attempts)}"

    def _open(self, trial: Trial | None, sent: Sent) -> _OpenRun:
        run = self._describe(trial)
        self.announce(0)
        last_epoch = self.tracker.open(run)
        return _OpenRun(run, sent.epochs if last_epoch is None else last_epoch)

    def _describe(self, trial: Trial | None) -> TrackedRun:
        spec, sweep, started = (
            self.folder.spec,
            self.manifest.sweep,
            self.manifest.attempts[0].started,
        )
        key = _digest(f"{self.manifest.outline.name} {started.isoformat()} {sweep and sweep.id}")
        if trial:
            # The spec of a trial that failed before its first epoch may be one that cannot be made.
            own = spec_of_trial(spec, trial) if trial.history.epochs else None
            values = self._values(own) if own else trial.params
            name, search = f"{spec.name} trial {trial.id}", Group(key, spec.name)
            return TrackedRun(f"{key}-{trial.id}", name, "trial", started, values, search)
        group = Group(_digest(sweep.id), sweep.name) if sweep else None
        kind: Any = "search" if spec.has_trials else "run"
        name = self.folder.path.name if sweep else spec.name  # It tells seeds and folds apart.
        return TrackedRun(key, name, kind, started, self._values(spec), group)

    def _values(self, spec: Spec) -> dict[str, Any]:
        """A search's spec is given as written, as its defaults are not what its trials use."""
        values = spec.to_document() if spec.is_search else spec.model_dump()
        if spec.model.module:
            values["model"]["module"] = self.folder.relative(spec.model).module
        return {key: value for key, value in values.items() if key != "loggers"}

    def _lasting_epochs(self, trial: Trial) -> list[Epoch]:
        """A tracker cannot take a point back, so it gets only those that will not be replaced.

        A resumed trial repeats the epochs after its checkpoint, and PBT replaces whole histories.
        """
        if trial.status != "running":
            return trial.history.epochs
        tune = self.folder.spec.tune
        if not trial.saved or (tune and isinstance(tune.scheduler, Pbt)):
            return []
        return trial.history.epochs[: trial.saved.epoch]

    def _copy_model(self, target: Path) -> int:
        """Copies the files that `load_run` needs to predict, and returns their size."""
        folder, model = self.folder, self.folder.relative(self.folder.spec.model)
        files = [folder.manifest_file, folder.spec_file, folder.result_file]
        files += [folder.card_file, folder.weights_file]
        files += [folder.best_spec_file] if folder.best_spec_file.exists() else []
        names = [file.name for file in files] + ([model.module_file] if model.module else [])
        for name in names:
            copy(folder.path / name, target / name)
        return sum((target / name).stat().st_size for name in names)


def _ending_of_run(result: Result | None, step: int) -> Ending:
    if result is None or result.status in ("running", "interrupted"):
        return Ending("interrupted", None, {}, step)
    if result.status == "failed":
        return Ending("failed", result.error, {}, step)
    scores = _named("best_val", result.validation) | _named("test", result.test)
    best = {"best_epoch": result.best_epoch, "best_trial": result.best_trial}
    return Ending("finished", None, scores | {k: v for k, v in best.items() if v}, step)


def _ending_of_trial(trial: Trial) -> Ending:
    if trial.status == "running":
        return Ending("interrupted", None, {}, 0)
    scores: dict[str, float] = {}
    if best := trial.score:
        values = curve_values(best).items()
        scores = {f"best_{name}": value for name, value in values if name.startswith("val_")}
        scores["best_epoch"] = best.epoch
    return Ending(trial.status, trial.error or trial.reason, scores, len(trial.history.epochs))


def _named(prefix: str, scores: Scores | None) -> dict[str, float]:
    if scores is None:
        return {}
    values = scores.model_dump(include={"loss", "accuracy", "balanced_accuracy"}, exclude_none=True)
    return {f"{prefix}_{name}": value for name, value in [*values.items(), *scores.metrics.items()]}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
