"""Sends runs to MLflow. Only the sender's process imports this."""

import os
import re
from itertools import accumulate
from pathlib import Path

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag

from orchestrator.errors import RunError
from orchestrator.loggers.trackers.base import Ending, Group, TrackedRun, Tracker, curve_values
from orchestrator.runs.differences import flatten
from orchestrator.runs.records.training import Epoch
from orchestrator.spec.loggers import Mlflow

_KEY_TAG, _STATUS_TAG, _REASON_TAG = (f"orchestrator.{x}" for x in ("key", "status", "reason"))
_STATUSES = {"failed": "FAILED", "interrupted": "KILLED"}
_DEFAULT_EXPERIMENT_ID = "0"
# A request takes 1,000 points. It holds whole epochs, so that none is ever stored in part.
_EPOCHS_PER_REQUEST = 50
_LONGEST_NAME = 240


class MlflowTracker(Tracker):
    """Finds its runs again by a tag. Trials and a sweep's members are child runs."""

    def __init__(self, spec: Mlflow) -> None:
        self.client = mlflow.MlflowClient()
        self.experiment = spec.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self.given_id = os.environ.get("MLFLOW_EXPERIMENT_ID", _DEFAULT_EXPERIMENT_ID)
        server = re.sub(r"(?<=//).*@|\?.*", "", mlflow.get_tracking_uri())
        self.destination = f"{server} {self.experiment or self.given_id}"
        self.run_ids: dict[str, str] = {}

    def open(self, run: TrackedRun) -> int:
        experiment = self._experiment_id()
        stored = self._find(experiment, run.key)
        if stored is None:
            tags = {_KEY_TAG: run.key}
            if run.group:
                tags["mlflow.parentRunId"] = self._parent_id(experiment, run.group)
            stored = self.client.create_run(experiment, _milliseconds(run), tags, run.name)
        run_id = self.run_ids[run.key] = stored.info.run_id
        self.client.update_run(run_id, status="RUNNING")

        values = {_as_name(path): str(value) for path, value in flatten(run.spec, "")}
        params, tags = stored.data.params, {_STATUS_TAG: "running"}
        # MLflow refuses to change a parameter, so what a resume has changed becomes a tag.
        for name, value in values.items():
            if params.get(name, value) != value or f"changed.{name}" in stored.data.tags:
                tags[f"changed.{name}"] = value
        self.client.log_batch(
            run_id,
            params=[Param(name, value) for name, value in values.items() if name not in params],
            tags=[RunTag(name, value) for name, value in tags.items()],
        )
        if _REASON_TAG in stored.data.tags:
            self.client.delete_tag(run_id, _REASON_TAG)
        points = self.client.get_metric_history(run_id, "val_loss")
        return max((int(point.step) for point in points), default=0)

    def log(self, run: TrackedRun, epochs: list[Epoch], first: int) -> None:
        # MLflow drops a point that it has already, which needs the same time in each request.
        times = [_milliseconds(run, each) for each in accumulate(e.seconds for e in epochs)]
        for start in range(first, len(epochs), _EPOCHS_PER_REQUEST):
            points = [
                Metric(name, value, times[epoch.epoch - 1], epoch.epoch)
                for epoch in epochs[start : start + _EPOCHS_PER_REQUEST]
                for name, value in curve_values(epoch).items()
            ]
            self.client.log_batch(self.run_ids[run.key], points)

    def close(self, run: TrackedRun, ending: Ending, model: Path | None) -> None:
        run_id, time = self.run_ids[run.key], _milliseconds(run)
        tags = {_STATUS_TAG: ending.status, _REASON_TAG: ending.reason}
        self.client.log_batch(
            run_id,
            [Metric(name, value, time, ending.step) for name, value in ending.scores.items()],
            tags=[RunTag(name, value) for name, value in tags.items() if value],
        )
        # The status comes first, so that it is right even if the model cannot be stored.
        self.client.set_terminated(run_id, _STATUSES.get(ending.status, "FINISHED"))
        if model:
            self.client.log_artifacts(run_id, str(model), "model")

    def _experiment_id(self) -> str:
        if not self.experiment:
            return self.given_id
        found = self.client.get_experiment_by_name(self.experiment)
        if found and found.lifecycle_stage == "deleted":
            raise RunError("its experiment was deleted")
        return str(found.experiment_id if found else self.client.create_experiment(self.experiment))

    def _find(self, experiment: str, key: str) -> Run | None:
        found = self.client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)
        return found[0] if found else None

    def _parent_id(self, experiment: str, group: Group) -> str:
        """A search is its own parent run. A sweep's only holds the members, so it ends at once."""
        parent = self._find(experiment, group.key)
        if parent is None:
            tags = {_KEY_TAG: group.key}
            parent = self.client.create_run(experiment, tags=tags, run_name=group.name)
            self.client.set_terminated(parent.info.run_id)
        return str(parent.info.run_id)


def _as_name(path: str) -> str:
    """A path can hold the user's own keys, and MLflow allows few characters in a name."""
    return re.sub(r"[^\w. -]", "_", path)[:_LONGEST_NAME]


def _milliseconds(run: TrackedRun, seconds_in: float = 0) -> int:
    return int((run.started.timestamp() + seconds_in) * 1000)
