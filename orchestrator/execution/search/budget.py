"""Whether a search has used up its time or reached its target."""

import time
from datetime import datetime

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import as_merit

_SECONDS_BETWEEN_RECORDS = 1


class Budget:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.tune = folder, folder.spec.tune
        state, started = folder.search_state(), folder.manifest().attempts[-1].started
        waited = (datetime.now().astimezone() - started).total_seconds()
        self.origin = time.monotonic() - waited - state.seconds
        self.ended_by = state.ended_by
        self._record()

    def is_spent(self) -> bool:
        seconds = time.monotonic() - self.origin
        if not self.ended_by and self.tune and self.tune.time and seconds >= self.tune.time:
            self.ended_by = "time"
            self._record()
        elif seconds > self.recorded + _SECONDS_BETWEEN_RECORDS:
            self._record()
        return self.ended_by is not None

    def observe(self, trial: Trial) -> None:
        metric, best = self.folder.spec.train.metric, trial.history.best
        if not (self.tune and self.tune.target and best) or self.ended_by == "target":
            return
        if best.merit(metric) >= as_merit(self.tune.target, metric):
            self.ended_by = "target"
            self._record()

    def _record(self) -> None:
        self.recorded = time.monotonic() - self.origin
        self.folder.write_search_state(seconds=self.recorded, ended_by=self.ended_by)
