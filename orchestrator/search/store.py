"""Keeps a search's state in the run folder. Only the search's driver writes these records."""

import time
from datetime import datetime

from orchestrator.loggers import Loggers
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import as_objective
from orchestrator.runs.results import best_trials, spec_of_trial
from orchestrator.spec.tune import Pbt
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import Location

_SECONDS_BETWEEN_RECORDS = 1


class TrialStore:
    """Holds the trials' records, and deletes the weights and checkpoints that no trial needs."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.metric = folder, folder.spec.train.chosen_metric
        self.trials = {trial.id: trial for trial in folder.trials()}
        self.open = {each.id for each in self.trials.values() if each.status == "running"}
        self.best = best_trials(self.trials.values(), self.metric, folder.spec.winners)
        self.checkpoints: set[Location] = set(folder.path.glob("trials/*/epoch-*.safetensors"))
        for trial in self.open_trials():
            # A copy that was taken during the search may lack it.
            if trial.saved and folder.trial_checkpoint(trial.saved) not in self.checkpoints:
                self.trials[trial.id] = trial.model_copy(update={"saved": None})
        self._drop_unused_checkpoints()

    def open_trials(self) -> list[Trial]:
        """List the trials that have not ended, oldest first."""
        return [self.trials[trial_id] for trial_id in sorted(self.open)]

    def record(self, trial: Trial) -> None:
        """Write a trial's new state."""
        if trial.id not in self.trials:
            self.folder.trial(trial.id).path.mkdir(parents=True, exist_ok=True)
            self.open.add(trial.id)
        if trial.saved:
            self.checkpoints.add(self.folder.trial_checkpoint(trial.saved))
        outranked: set[int] = set()
        if trial.status != "running":
            self.open.discard(trial.id)
            trial = trial.model_copy(update={"saved": None})
            rivals = [trial, *self.best]
            self.best = best_trials(rivals, self.metric, self.folder.spec.winners)
            outranked = {each.id for each in rivals} - {each.id for each in self.best}
        if trial.id in outranked:
            # Its confusion matrix would be most of the record.
            first, *later = (h.model_copy(update={"validation": None}) for h in trial.histories)
            trial = trial.model_copy(update={"history": first, "later_folds": later})
        write_record(self.folder.trial(trial.id).record_file, trial)
        self.trials[trial.id] = trial
        if trial.status != "running":
            Loggers(self.folder, trial.id).log(trial.history)
        for trial_id in outranked:
            for fold in range(1, self.trials[trial_id].fold + 1):
                self.folder.trial(trial_id).weights_of_fold(fold).unlink(missing_ok=True)
        self._drop_unused_checkpoints()

    def _drop_unused_checkpoints(self) -> None:
        saves = (trial.saved for trial in self.open_trials())
        needed = {self.folder.trial_checkpoint(saved) for saved in saves if saved}
        for file in self.checkpoints - needed:
            file.unlink(missing_ok=True)
        self.checkpoints = needed


class Budget:
    """Tracks a search's time limit and target score, over all its attempts."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.tune = folder, folder.spec.tune
        state, started = folder.search_state(), folder.manifest().attempts[-1].started
        waited = (datetime.now().astimezone() - started).total_seconds()
        self.origin = time.monotonic() - waited - state.seconds
        self.ended_by, self.deadline = state.ended_by, folder.manifest().attempts[-1].deadline
        self._record()

    def is_spent(self) -> bool:
        """Tell whether the time is up, or the target has been reached."""
        seconds = time.monotonic() - self.origin
        if not self.ended_by and self.tune and self.tune.time and seconds >= self.tune.time:
            self.ended_by = "time"
            self._record()
        elif seconds > self.recorded + _SECONDS_BETWEEN_RECORDS:
            self._record()
        return self.ended_by is not None

    def observe(self, trial: Trial) -> None:
        """Note whether this trial has reached the target, or the end of `train.time`."""
        metric, best = self.folder.spec.train.chosen_metric, trial.score
        # A population's trials each have their part of the time, and end by themselves.
        is_open_ended = self.tune and not isinstance(self.tune.scheduler, Pbt)
        if is_open_ended and self.deadline and trial.history.epochs:
            own_steps = spec_of_trial(self.folder.spec, trial).train.steps
            is_cut_short = trial.history.ended_at_step not in (None, own_steps)
            if is_cut_short or time.time() + trial.history.epochs[-1].seconds > self.deadline.time:
                self.ended_by = self.ended_by or "time"
                self._record()
        if not (self.tune and self.tune.target and best) or self.ended_by == "target":
            return
        has_all_folds = len(trial.fold_scores) == self.folder.spec.folds_per_trial
        if has_all_folds and best.objective(metric) >= as_objective(self.tune.target, metric):
            self.ended_by = "target"
            self._record()

    def _record(self) -> None:
        self.recorded = time.monotonic() - self.origin
        self.folder.write_search_state(seconds=self.recorded, ended_by=self.ended_by)
