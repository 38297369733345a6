"""Lays out a Slurm job's folder, through which the login node and the job talk to each other."""

import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import platformdirs

from orchestrator.launchers.jobs import REQUEST_FILE, JobRequest, JobStatus, status_file
from orchestrator.runs.records.base import Record
from orchestrator.storage.files import read_record, write_record


class SubmittedJob(Record):
    """How a job was submitted."""

    time: datetime
    options: list[str]
    """The user's options for sbatch."""
    working_folder: Path
    marker: Path | None
    """A file beside the future run, by which the job can tell that it sees the same folder."""
    cluster: str | None = None


class Outcome(Record):
    """How a job ended, which is kept because Slurm soon forgets it."""

    state: Literal["succeeded", "failed", "stopped"]
    reason: str | None = None
    """Why it failed, if neither its run nor its status can say so."""


class JobFolder:
    """Names the files of one job, and reads and writes the records among them."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.package = path / "package"
        self.log_file = path / "slurm.log"
        self.ray_logs = path / "ray"
        self.submission_file = path / "submission.json"
        self.restarts_file = path / "restarts.json"
        self.outcome_file = path / "outcome.json"
        self.stop_file = path / "stop"
        """It exists once the user has asked to stop the job, which must then not be requeued."""

    def submission(self) -> SubmittedJob:
        """Read the record that every job has."""
        return SubmittedJob.model_validate_json(self.submission_file.read_bytes())

    def request(self) -> JobRequest:
        """Read what the job is to do. This is there until the job has ended."""
        return JobRequest.model_validate_json((self.package / REQUEST_FILE).read_bytes())

    def status(self) -> JobStatus:
        """Read what the job has said about itself."""
        return read_record(status_file(self.path.parent, self.name), JobStatus) or JobStatus()

    def outcome(self) -> Outcome | None:
        """Read how the job ended, if that is known yet."""
        return read_record(self.outcome_file, Outcome)

    def close(self, outcome: Outcome) -> None:
        """Remove what only a running job needs, and record the job's end."""
        shutil.rmtree(self.package, ignore_errors=True)
        self.remove_marker()
        write_record(self.outcome_file, outcome)

    def remove_marker(self) -> None:
        """Remove the file that was put beside the future run."""
        if marker := self.submission().marker:
            with suppress(OSError):
                marker.unlink()


def jobs_folder() -> Path:
    """Return the folder of the user's jobs. It is under their home, which all nodes mount."""
    return platformdirs.user_state_path("orchestrator").absolute() / "slurm"
