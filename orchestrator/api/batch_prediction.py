"""Starts a job that labels pictures across a cluster, and gets its predictions.

PyTorch, NumPy and the live console are imported late, so that other commands start without them.
"""

import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from orchestrator.errors import InputError, RunError
from orchestrator.launchers.jobs import (
    CARRIED_RUN,
    BatchPrediction,
    JobClient,
    JobRequest,
    JobStatus,
    connect,
)
from orchestrator.runs.folder import RunFolder, fresh_name
from orchestrator.runs.predictions import AnyPrediction
from orchestrator.runs.trust import trusted_digests
from orchestrator.storage.locations import Location, is_url, locate

_JOB_NAME = "predict"


@dataclass(frozen=True)
class PredictionJob:
    """A handle on a cluster's job that labels pictures."""

    name: str
    address: str

    def predictions(self, *, progress: TextIO | None = None) -> list[AnyPrediction]:
        """Wait for the job, and answer as `Run.predict` does. Ctrl-C stops the job."""
        from orchestrator.inference.chunks import joined, read_results
        from orchestrator.reporting.console import TextConsole

        client, console = connect(self.address), TextConsole(progress or io.StringIO())
        try:
            status = self._wait(client, progress)
        except KeyboardInterrupt:
            console.say(f"Stopping the job {self.name}")
            client.stop(self.name)
            raise
        if status.state == "stopped":
            raise RunError(f"the job {self.name} was stopped")
        if status.state != "succeeded":
            raise RunError(f"the job {self.name} failed: {status.failure or status.last_output}")
        if status.warning:
            console.note(status.warning)
        return joined(read_results(client.read_predictions(self.name)))

    def _wait(self, client: JobClient, progress: TextIO | None) -> JobStatus:
        from orchestrator.reporting.live import decoding, line_printer

        with decoding(progress) as on_progress:

            def show(status: JobStatus) -> None:
                if status.labelled and status.labelled[1]:
                    on_progress("Labelling", *status.labelled)

            return client.wait(self.name, line_printer(progress), show)


def find_prediction(name: str, address: str) -> PredictionJob:
    """Return an earlier job by its name, and refuse one that trains."""
    if not name.startswith(f"{_JOB_NAME}-") or connect(address).status(name).run:
        raise InputError("name the pictures to label after the run")
    return PredictionJob(name, address)


def start_prediction(
    run: str | Location,
    inputs: Any,
    address: str,
    *,
    top: int = 1,
    overrides: Mapping[str, Any] = {},
    trust_code: bool = False,
) -> PredictionJob:
    """Start a job, and return as soon as the cluster has it.

    A run on this machine goes with the job if it is small enough. Any other `run` is an earlier
    job's name, or a folder or URL as the cluster sees it.
    """
    from orchestrator.launchers.job_package import can_carry, pack

    paths, client = _paths(inputs), connect(address)
    is_relative = any(not is_url(path) and not Path(path).is_absolute() for path in paths)
    task = BatchPrediction(
        run=str(run),
        inputs=paths,
        working_folder=str(Path.cwd()) if is_relative else "/",
        top=top,
        overrides=dict(overrides),
        trusted_digests=trusted_digests(),
        trust_code=trust_code,
    )
    files = {}
    if path := local_run(run):
        from orchestrator.inference.predictor import prediction_files, weights_digest

        trusted = None if trust_code else task.trusted_digests
        if can_carry(model := prediction_files(RunFolder.open(path), top, trusted)):
            files = {f"{CARRIED_RUN}/{name}": content for name, content in model.items()}
            task = task.model_copy(update={"run": None})
        else:
            shared = {"run": str(path.absolute()), "weights_digest": weights_digest(model)}
            task = task.model_copy(update=shared)
    name = fresh_name(_JOB_NAME, salted=True)
    client.submit(name, pack(JobRequest(job=name, task=task), files))
    return PredictionJob(name, address)


def local_run(run: str | Location) -> Path | None:
    """Return the run's folder if it is on this machine."""
    return path if isinstance(path := locate(run), Path) and path.is_dir() else None


def _paths(inputs: Any) -> list[str]:
    is_several = isinstance(inputs, Iterable) and not isinstance(inputs, str)
    items = list(inputs) if is_several else [inputs]
    if not items:
        raise InputError("there are no pictures to label")
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError("a cluster labels paths and s3:// URLs, not images or arrays in memory")
    return list(map(os.fspath, items))
