"""Manages Slurm jobs from a login node, which shares its files with the compute nodes."""

import io
import shlex
import shutil
import sys
import time
import zipfile
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.launchers.jobs import (
    ACTIVE_STATES,
    PREDICTIONS_FILE,
    JobClient,
    JobStatus,
    JobSummary,
    Resumption,
    Submission,
)
from orchestrator.launchers.slurm import commands
from orchestrator.launchers.slurm.commands import QueueEntry
from orchestrator.launchers.slurm.folder import JobFolder, Outcome, SubmittedJob, jobs_folder
from orchestrator.runs.sweep import RunOrSweepFolder, open_run_or_sweep
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import locate, stamp

# One controller serves a whole site, so it is asked far less often than the job's files are read.
_SECONDS_BETWEEN_QUERIES = 15
_SECONDS_BETWEEN_CANCELS = 2


class _Answer(NamedTuple):
    """What Slurm last said about a job, when it said so, and the stamp of the job's log then."""

    entry: QueueEntry | None
    time: float
    log: str | None


class SlurmJobClient(JobClient):
    """The client for this machine's Slurm. `options` are given to sbatch for each new job."""

    poll_seconds = 1
    shares_files = True

    def __init__(self, options: str = "") -> None:
        self.options = commands.sbatch_options(options)
        self.answers: dict[str, _Answer] = {}

    def submit(self, name: str, package: bytes) -> None:
        # The folder is private, as the job runs the code in it.
        jobs_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        job = JobFolder(jobs_folder() / name)
        try:
            zipfile.ZipFile(io.BytesIO(package)).extractall(job.package)
            write_record(job.submission_file, submission := self._prepare(job))
            command = [sys.executable, "-m", "orchestrator.launchers.slurm.batch", str(job.path)]
            log = str(job.log_file).replace("%", "%%")
            own = [f"--job-name={name}", f"--output={log}", f"--wrap=exec {shlex.join(command)}"]
            # The user's come last, so that --no-requeue wins.
            cluster = commands.sbatch(
                [*own, "--open-mode=append", "--requeue", *submission.options]
            )
        except Exception:
            if job.submission_file.exists():
                job.remove_marker()
            shutil.rmtree(job.path, ignore_errors=True)
            raise
        if cluster:
            write_record(job.submission_file, submission.model_copy(update={"cluster": cluster}))

    def status(self, name: str) -> JobStatus:
        job = self._job(name)
        entry = None if job.outcome() else self._recent_entry(job)
        outcome, status = _outcome(job, entry), job.status()
        if outcome:
            job.remove_marker()  # The job could not, if it did not see that folder.
            failure = outcome.reason or status.failure
            changes = {
                "state": outcome.state,
                "failure": failure if outcome.state == "failed" else None,
                "last_output": failure or f"see {job.log_file}",
            }
            return status.model_copy(update=changes)
        assert entry
        if _state(entry) == "running":
            return status.model_copy(update={"state": "running"})
        again = " again" if entry.restarts else ""
        why = "" if entry.reason == "None" else f" ({entry.reason})"
        notice = f"Slurm job {entry.id} is waiting in the queue{again}{why}"
        return status.model_copy(update={"notice": notice})

    def stop(self, name: str) -> bool:
        job = self._job(name)
        if _outcome(job, None if job.outcome() else _entry(job)):
            return False
        job.stop_file.touch()
        # It is cancelled again and again, as it may have been requeuing itself at this moment.
        while True:
            commands.scancel(name, job.submission().cluster)
            time.sleep(_SECONDS_BETWEEN_CANCELS)
            if not (entry := _entry(job)) or entry.has_ended:
                _outcome(job, entry)
                return True

    def open_run(self, name: str) -> RunOrSweepFolder:
        if (path := self._job(name).status().run) is None:
            raise InputError(f"the job {name} has no run yet")
        return open_run_or_sweep(locate(path))

    def read_predictions(self, name: str) -> bytes:
        return (self._job(name).path / PREDICTIONS_FILE).read_bytes()

    def list_jobs(self) -> list[JobSummary]:
        folders = map(JobFolder, jobs_folder().glob("*/"))
        jobs = {job: job.submission() for job in folders if job.submission_file.exists()}
        clusters = {each.cluster for job, each in jobs.items() if not job.outcome()}
        queue = {name: each for on in clusters for name, each in commands.squeue(None, on).items()}
        summaries = []
        for job, submission in jobs.items():
            outcome = _outcome(job, queue.get(job.name))
            state = outcome.state if outcome else _state(queue[job.name])
            summaries.append(JobSummary(job.name, state, submission.time))
        return sorted(summaries, key=lambda each: each.started)

    def _prepare(self, job: JobFolder) -> SubmittedJob:
        """Settle the job's options, and mark the folder that is to hold its run."""
        task, options, marker = job.request().task, self.options, None
        if isinstance(task, Resumption) and (earlier := _find(task.run)):
            if self.status(earlier.name).state in ACTIVE_STATES:
                raise InputError(f"the job {earlier.name} has not ended; attach to it, or stop it")
            self.open_run(earlier.name)  # It may have ended before it had one.
            options = [*earlier.submission().options, *options]  # sbatch takes the last of each.
        if isinstance(task, Submission) and isinstance(
            run := task.folder(job.name, Path.cwd()), Path
        ):
            marker = run.parent / f".shared-{job.name}"
            try:
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
            except OSError as error:
                raise InputError(f"cannot store runs in {run.parent}: {error.strerror}") from None
        return SubmittedJob(
            time=datetime.now(), options=options, working_folder=Path.cwd(), marker=marker
        )

    def _job(self, name: str) -> JobFolder:
        if job := _find(name):
            return job
        raise InputError(f"you have no Slurm job '{name}'; `list --address slurm` shows your jobs")

    def _recent_entry(self, job: JobFolder) -> QueueEntry | None:
        """Ask Slurm now and then, and at once if a job that was waiting has written to its log."""
        last, log = self.answers.get(job.name), stamp(job.log_file)
        has_started = last and last.entry and last.entry.state == "PENDING" and log != last.log
        if not last or has_started or time.monotonic() > last.time + _SECONDS_BETWEEN_QUERIES:
            last = self.answers[job.name] = _Answer(_entry(job), time.monotonic(), log)
        return last.entry


def _find(name: str) -> JobFolder | None:
    job = JobFolder(jobs_folder() / name)
    return job if job.name == name and job.submission_file.exists() else None


def _entry(job: JobFolder) -> QueueEntry | None:
    return commands.squeue(job.name, job.submission().cluster).get(job.name)


def _state(entry: QueueEntry) -> str:
    """Return pending or running, for a job that has not ended."""
    return "running" if entry.state in ("RUNNING", "COMPLETING") else "pending"


def _outcome(job: JobFolder, entry: QueueEntry | None) -> Outcome | None:
    """Return how the job ended, and work that out if it was killed before it could say so."""
    if (outcome := job.outcome()) or (entry and not entry.has_ended):
        return outcome
    if job.stop_file.exists() or (entry and entry.state == "CANCELLED"):
        outcome = Outcome(state="stopped")
    elif entry and entry.state == "COMPLETED":
        outcome = Outcome(state="succeeded")  # A network file system may show new files late.
    else:
        ending = f"Slurm ended the job as {entry.state}" if entry else "Slurm no longer has the job"
        advice = f"see {job.log_file}"
        if not job.log_file.exists():
            advice = f"it was cancelled in the queue, or its node cannot write to {job.path}"
        outcome = Outcome(state="failed", reason=f"{ending}; {advice}")
    # Not being in the queue proves nothing: the job may be on its way there, or on another cluster.
    if entry or job.stop_file.exists():
        job.close(outcome)
    return outcome
