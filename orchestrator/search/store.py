"""A search's trials as the run folder records them. The driver alone writes these records."""

from orchestrator.loggers.tensorboard import write_events
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Trial
from orchestrator.runs.results import best_trials
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import Location


class TrialStore:
    """It also deletes the weights and checkpoints that no trial needs any more."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.metric = folder, folder.spec.train.metric
        self.trials = {trial.id: trial for trial in folder.trials()}
        self.open = {each.id for each in self.trials.values() if each.status == "running"}
        self.leaders = best_trials(self.trials.values(), self.metric, folder.spec.ensemble)
        self.checkpoints: set[Location] = set(folder.path.glob("trials/*/epoch-*.safetensors"))
        for trial in self.open_trials():
            # A copy that was taken during the search may lack it.
            if trial.saved and folder.trial_checkpoint(trial.saved) not in self.checkpoints:
                self.trials[trial.id] = trial.model_copy(update={"saved": None})
        self._drop_unused_checkpoints()

    def open_trials(self) -> list[Trial]:
        return [self.trials[trial_id] for trial_id in sorted(self.open)]

    def record(self, trial: Trial) -> None:
        if trial.id not in self.trials:
            self.folder.trial(trial.id).path.mkdir(parents=True, exist_ok=True)
            self.open.add(trial.id)
        if trial.saved:
            self.checkpoints.add(self.folder.trial_checkpoint(trial.saved))
        outranked: set[int] = set()
        if trial.status != "running":
            self.open.discard(trial.id)
            trial = trial.model_copy(update={"saved": None})
            rivals = [trial, *self.leaders]
            self.leaders = best_trials(rivals, self.metric, self.folder.spec.ensemble)
            outranked = {each.id for each in rivals} - {each.id for each in self.leaders}
        if trial.id in outranked:
            # Its confusion matrix would be most of the record.
            history = trial.history.model_copy(update={"validation": None})
            trial = trial.model_copy(update={"history": history})
        write_record(self.folder.trial(trial.id).record_file, trial)
        self.trials[trial.id] = trial
        if trial.status != "running":
            write_events(self.folder.events / f"trial-{trial.id:04}", trial.history.epochs)
        for trial_id in outranked:
            self.folder.trial(trial_id).weights_file.unlink(missing_ok=True)
        self._drop_unused_checkpoints()

    def _drop_unused_checkpoints(self) -> None:
        saves = (trial.saved for trial in self.open_trials())
        needed = {self.folder.trial_checkpoint(saved) for saved in saves if saved}
        for file in self.checkpoints - needed:
            file.unlink(missing_ok=True)
        self.checkpoints = needed
