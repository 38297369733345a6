"""Defines what the user asks of a cluster job, what the job answers, and the client for it."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, RunError
from orchestrator.runs.folder import DEFAULT_PARENT
from orchestrator.runs.records.base import Record
from orchestrator.runs.sweep import RunOrSweepFolder
from orchestrator.spec.loading import SpecOrigin, load_spec
from orchestrator.spec.root import Spec
from orchestrator.storage.locations import Location, RemotePath, locate

REQUEST_FILE = "request.json"
CARRIED_RUN, PREDICTIONS_FILE = "run", "predictions.jsonl.gz"
STORAGE_VARIABLE = "ORCHESTRATOR_STORAGE"
ACTIVE_STATES = ("pending", "running")
_RECONNECT_SECONDS = 60


class SubmittedSpec(Record):
    """One spec of a `Submission`, and what became of its data."""

    spec: dict[str, Any]
    origin: dict[str, Any]
    carried_data: str | None = None
    """The cache key of the decoded data in the job's package."""
    why_not_carried: str | None = None

    def load(self) -> tuple[Spec, SpecOrigin]:
        """Return the spec, and the lines that it had on the user's machine."""
        return load_spec(self.spec)[0], SpecOrigin(**self.origin)


class Submission(Record):
    """Asks a job to start a new run, or a sweep."""

    specs: list[SubmittedSpec]
    is_sweep: bool
    out: str | None
    storage: str | None

    def folder(self, job: str, base: Path) -> Location:
        """Return the new folder on the cluster. A relative storage starts at `base`."""
        out = self.out and locate(self.out)
        storage = self.storage or os.environ.get(STORAGE_VARIABLE)
        if isinstance(out, RemotePath) or (out and not storage and _can_make(out)):
            return out
        parent = locate(storage or DEFAULT_PARENT)
        return (base / parent if isinstance(parent, Path) else parent) / job

    def entry_for(self, spec: Spec) -> SubmittedSpec | None:
        """Find what was sent for a spec."""
        return next((each for each in self.specs if each.load()[0] == spec), None)


def _can_make(folder: Path) -> bool:
    """A path on the user's machine may be one that the head's user cannot write to."""
    return os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK)


def data_archive(cache_key: str) -> str:
    """Name the file in a job's package that holds some decoded data."""
    return f"{cache_key}.zip"


class Resumption(Record):
    """Asks a job to resume a run or a sweep."""

    run: str
    """An earlier job, or a folder as the cluster sees it."""
    epochs: int | None
    trials: int | None
    overrides: dict[str, Any]
    trusted_digests: frozenset[str] = frozenset()
    """The code that the user trusts. The head may be new, or shared with other people."""
    trust_code: bool = False


class BatchPrediction(Record):
    """Asks a job to label pictures with a run's model."""

    run: str | None
    """An earlier job, or a folder as the cluster sees it. None is the run in the job's package."""
    weights_digest: str | None = None
    """Identifies the model of a local run that was too big to send."""
    inputs: list[str]
    working_folder: str
    """Where relative inputs start. They stay relative, as they name the predictions."""
    top: int
    overrides: dict[str, Any]
    trusted_digests: frozenset[str]
    trust_code: bool


class JobRequest(Record):
    """The file in a job's package that tells the job what to do."""

    job: str
    task: Submission | Resumption | BatchPrediction


class JobStatus(Record):
    """How far a job has got. The job writes all but the last two fields, which its client adds."""

    run: str | None = None
    """The run's folder, once there is one."""
    notice: str = ""
    refusal: str | None = None
    """What was wrong with the input."""
    failure: str | None = None
    """The error that ended the job, if no run records it."""
    labelled: tuple[int, int] | None = None
    """If the job labels pictures, how many are done, and how many it knows of."""
    warning: str | None = None
    """What the user should know about the model that labels them."""
    state: str = "pending"
    """Or running, stopped, succeeded or failed."""
    last_output: str = ""
    """The last line printed by a job that ended without a run."""


def status_file(jobs_folder: Path, job: str) -> Path:
    """Return the file in which a job keeps its `JobStatus`."""
    return jobs_folder / f"{job}.json"


@dataclass(frozen=True)
class JobSummary:
    """One row of `list --address`."""

    name: str
    status: str
    started: datetime


class JobClient(ABC):
    """Manages a cluster's jobs from the user's machine. A lost connection is an `OSError`."""

    poll_seconds = 0.5
    shares_files = False
    """Whether the nodes see this machine's data and caches, so that no data has to be sent."""

    @abstractmethod
    def submit(self, name: str, package: bytes) -> None:
        """Start a job in a folder that holds the files of `package`, which is a zip archive."""

    @abstractmethod
    def status(self, name: str) -> JobStatus:
        """Return the job's present status."""

    @abstractmethod
    def stop(self, name: str) -> bool:
        """Stop the job, wait until it has ended, and return whether it was still active."""

    @abstractmethod
    def open_run(self, name: str) -> RunOrSweepFolder:
        """Open the job's run or sweep where it is stored, so that it can be read or copied."""

    @abstractmethod
    def read_predictions(self, name: str) -> bytes:
        """Download the `PREDICTIONS_FILE` of a job that has labelled pictures."""

    @abstractmethod
    def list_jobs(self) -> list[JobSummary]:
        """List the jobs that this program submitted, oldest first."""

    def follow(
        self,
        name: str,
        announce: Callable[[str], None],
        watching: Callable[[RunOrSweepFolder], AbstractContextManager[None]],
    ) -> RunOrSweepFolder:
        """Show the job's notices and its run until the job ends, and return the run."""
        folder = None
        with ExitStack() as shown:

            def show(status: JobStatus) -> None:
                nonlocal folder
                if status.labelled:
                    raise InputError(
                        f"the job {name} labels pictures; `predict {name} --address` follows it"
                    )
                if status.run and not folder:
                    shown.enter_context(watching(found := self.open_run(name)))
                    folder = found

            status = self.wait(name, announce, show)
        if folder is None:
            why = "was stopped" if status.state == "stopped" else f"failed: {status.last_output}"
            raise RunError(f"before it had a run, the job {name} {why}")
        if status.failure:
            raise RunError(f"{name} failed: {status.failure}")
        return folder

    def wait(
        self, name: str, announce: Callable[[str], None], show: Callable[[JobStatus], None]
    ) -> JobStatus:
        """Show the job's notices and each status until the job ends, and raise its refusal."""
        notice, heard_at, is_over = "", time.monotonic(), False
        while not is_over:
            try:
                status = self.status(name)
                if status.notice and status.notice != notice:
                    announce(notice := status.notice)
                show(status)
                heard_at, is_over = time.monotonic(), status.state not in ACTIVE_STATES
            except OSError as error:
                if time.monotonic() > heard_at + _RECONNECT_SECONDS:
                    raise RunError(
                        f"lost touch with the job {name}, which goes on: {error}"
                    ) from None
            time.sleep(0 if is_over else self.poll_seconds)
        if status.refusal:
            raise InputError(status.refusal)
        return status


def connect(address: str) -> JobClient:
    """Return the client for the cluster that `--address` names."""
    if (words := address.split(maxsplit=1))[:1] == ["slurm"]:
        from orchestrator.launchers.slurm.client import SlurmJobClient

        return SlurmJobClient(*words[1:])
    from orchestrator.launchers.ray.jobs import RayJobClient  # Other commands start without Ray.

    return RayJobClient(address)
