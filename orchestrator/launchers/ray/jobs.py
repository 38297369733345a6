"""A job as its user sees it: started, followed, stopped, and its run brought home."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import InputError, RunError
from orchestrator.launchers.ray.dashboard import Dashboard, LogFolder
from orchestrator.launchers.ray.job_messages import BOARD, JobStatus
from orchestrator.launchers.ray.session import RAY_SETTINGS
from orchestrator.runs.copies import copy_run
from orchestrator.runs.folder import DEFAULT_PARENT, RunFolder
from orchestrator.storage.files import read_record
from orchestrator.storage.locations import Location, Remote, is_url, locate

_ENTRYPOINT = "python -m orchestrator.cli.head"
_MARK = {"made_by": "orchestrator"}
_PATIENCE = {
    "RAY_JOB_STOP_WAIT_TIME_S": "30",  # For writing the result.
    # An elastic run may ask for a node that has just gone, and counts again only after this.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
}
_UNDER_WAY = ("PENDING", "RUNNING")
_POLL_SECONDS, _PATIENCE_SECONDS = 0.5, 60


@dataclass(frozen=True)
class JobSummary:
    name: str
    status: str
    started: datetime


def start_job(dashboard: Dashboard, name: str, package: bytes) -> None:
    dashboard.start_job(name, _ENTRYPOINT, package, RAY_SETTINGS | _PATIENCE, _MARK)


def list_jobs(dashboard: Dashboard) -> list[JobSummary]:
    ours = (job for job in dashboard.jobs() if job.get("metadata") == _MARK)
    found = [
        JobSummary(
            job["submission_id"],
            job["status"].lower(),
            datetime.fromtimestamp(job["start_time"] / 1e3),
        )
        for job in ours
    ]
    return sorted(found, key=lambda job: job.started)


def stop_job(dashboard: Dashboard, name: str) -> bool:
    """Returns whether it was still under way."""
    if was_going := dashboard.job(name)["status"] in _UNDER_WAY:
        dashboard.stop_job(name)
    while dashboard.job(name)["status"] in _UNDER_WAY:
        time.sleep(_POLL_SECONDS)
    return was_going


def follow_job(
    dashboard: Dashboard,
    name: str,
    say: Callable[[str], None],
    watching: Callable[[RunFolder], AbstractContextManager[None]],
) -> RunFolder:
    """Shows the job until it ends, and returns its run where it lies."""
    folder, notice, heard_at, is_over = None, "", time.monotonic(), False
    with ExitStack() as shown:
        while not is_over:
            try:
                job = dashboard.job(name)
                job_status = _bulletin(dashboard, name, job)
                if job_status.notice and job_status.notice != notice:
                    say(notice := job_status.notice)
                if job_status.run and not folder:
                    shown.enter_context(watching(found := run_of(dashboard, name)))
                    folder = found
                heard_at, is_over = time.monotonic(), job["status"] not in _UNDER_WAY
            except OSError as error:
                if time.monotonic() > heard_at + _PATIENCE_SECONDS:
                    raise RunError(
                        f"lost touch with the job {name}, which goes on: {error}"
                    ) from None
            time.sleep(0 if is_over else _POLL_SECONDS)
    if job_status.refusal:
        raise InputError(job_status.refusal)
    if folder is None:
        last_lines = dashboard.job_log(name).strip().splitlines()[-1:] or [job["message"]]
        why = "was stopped" if job["status"] == "STOPPED" else f"failed: {last_lines[0]}"
        raise RunError(f"before it had a run, the job {name} {why}")
    return folder


def run_of(dashboard: Dashboard, name: str) -> RunFolder:
    """Read directly if this machine can, and otherwise through the dashboard."""
    job = dashboard.job(name)
    if (place := _bulletin(dashboard, name, job).run) is None:
        raise InputError(f"the job {name} has no run yet")
    if is_url(place):
        return RunFolder.open(locate(place))
    through_head = RunFolder.open(_board(dashboard, job) / name / PurePosixPath(place).name)
    with suppress(InputError, OSError):
        here = RunFolder.open(Path(place))
        if here.manifest().attempts[0].started == through_head.manifest().attempts[0].started:
            return here
    return through_head


def bring_home(folder: RunFolder, out: Location | None) -> RunFolder:
    """Copies a run to `out`, or under runs/, unless it is in reach where it is wanted."""
    if out is None and isinstance(folder.path, Path):
        return folder
    return copy_run(folder, out or DEFAULT_PARENT / folder.path.name)


def _board(dashboard: Dashboard, job: dict[str, Any]) -> Remote:
    node = job["driver_node_id"]
    return Remote(LogFolder(dashboard, node), PurePosixPath(BOARD), f"{dashboard.address}/")


def _bulletin(dashboard: Dashboard, name: str, job: dict[str, Any]) -> JobStatus:
    if not job.get("driver_node_id"):
        return JobStatus()
    return read_record(_board(dashboard, job) / f"{name}.json", JobStatus) or JobStatus()
