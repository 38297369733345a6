"""A search's trials as the run folder records them. The driver alone writes these records."""

from collections.abc import Iterator
from typing import Any

from orchestrator.errors import InputError
from orchestrator.execution.memory import images_per_pass, require_fit
from orchestrator.execution.outline import trainable_blueprint
from orchestrator.runs.files import write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Trial
from orchestrator.runs.results import best_trials
from orchestrator.spec.space import Sample, draw_samples, trial_spec


class Ledger:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        self.metric = folder.spec.train.metric
        # A trial that was cut off starts again.
        self.ended = {each.id: each for each in folder.trials() if each.status != "running"}
        self.running: dict[int, Trial] = {}
        self.write_error: str | None = None
        self.leaders = best_trials(self.ended.values(), self.metric, folder.spec.ensemble)

    def start_trials(self) -> Iterator[int]:
        """Yields each trial still to run. A sample that cannot train fails without a worker."""
        for trial_id, sample in enumerate(draw_samples(self.folder.spec), start=1):
            if self.write_error:
                return
            if trial_id in self.ended:
                continue
            self.folder.trial(trial_id).path.mkdir(parents=True, exist_ok=True)
            self.running[trial_id] = Trial(id=trial_id, status="running", params=sample)
            try:
                self.update(trial_id, parameters=self._vetted_size(sample))
            except InputError as error:
                self.update(trial_id, status="failed", error=str(error))
            else:
                yield trial_id

    def update(self, trial_id: int, **changes: Any) -> None:
        trial = self.running[trial_id] = self.running[trial_id].model_copy(update=changes)
        write_record(self.folder.trial(trial_id).record_file, trial)
        if trial.status != "running":
            self.ended[trial_id] = self.running.pop(trial_id)
            self._keep_only_leaders_weights(trial)

    def _vetted_size(self, sample: Sample) -> int:
        spec, data = trial_spec(self.folder.spec, sample), self.manifest.outline.data
        blueprint = trainable_blueprint(spec, data)
        images = images_per_pass(spec.train, data.count("train"), workers=1)
        require_fit(blueprint, images, self.manifest.attempts[-1].placement.memory)
        return blueprint.parameters

    def _keep_only_leaders_weights(self, newcomer: Trial) -> None:
        rivals = [newcomer, *self.leaders]
        self.leaders = best_trials(rivals, self.metric, self.folder.spec.ensemble)
        for trial_id in {each.id for each in rivals} - {each.id for each in self.leaders}:
            self.folder.trial(trial_id).weights_file.unlink(missing_ok=True)
