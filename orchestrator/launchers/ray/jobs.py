"""Manages jobs on a Ray cluster, with nothing but its dashboard's port and its token.

The Jobs API cannot return files. So a job puts its status, and a link to its run or a file of its
predictions, into the head's log folder, which the dashboard serves.
"""

import glob
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn
from urllib.parse import quote, urlsplit

import requests
from ray.job_submission import JobSubmissionClient

from orchestrator.errors import InputError, some_of
from orchestrator.launchers.jobs import (
    ACTIVE_STATES,
    PREDICTIONS_FILE,
    JobClient,
    JobStatus,
    JobSummary,
)
from orchestrator.launchers.ray.cluster_check import describe_failed_setup
from orchestrator.launchers.ray.job_environment import Project, check_cluster
from orchestrator.launchers.ray.runtime import JOBS_FOLDER, RAY_SETTINGS
from orchestrator.runs.sweep import RunOrSweepFolder, open_run_or_sweep
from orchestrator.storage.files import read_record
from orchestrator.storage.locations import RemotePath, is_url, locate
from orchestrator.storage.remote import RemoteFileSystem

_DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_TIMEOUTS = 5, 120
_ENTRY_MODULE = "orchestrator.cli.head"
_METADATA = {"made_by": "orchestrator"}
_UPLOAD_LOGGERS = ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging")
_JOB_SETTINGS = {
    "RAY_JOB_STOP_WAIT_TIME_S": "30",  # A stopped job needs time to write its result.
    "RAY_TRAIN_V2_ENABLED": "1",  # A cluster may have chosen the earlier Ray Train.
    # An elastic run may ask for a node that has just gone, and counts again only after this.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
}


class RayJobClient(JobClient):
    """The client for the Ray cluster whose dashboard answers at `address`."""

    def __init__(self, address: str) -> None:
        address = _DEFAULT_ADDRESS if address == "auto" else address.rstrip("/")
        self.address = address if "://" in address else f"http://{address}"
        if not self.address.startswith(("http://", "https://")):
            raise InputError(f"--address takes the dashboard's URL, such as {_DEFAULT_ADDRESS}")
        self.client = _SubmissionClient(self.address)
        try:
            with suppress(FileNotFoundError):
                self.client.get_job_info("none")
        except PermissionError:
            raise InputError(
                f"{self.address} refused the token. It is read from RAY_AUTH_TOKEN, "
                f"RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token, and must be the cluster's"
            ) from None
        except OSError:
            raise InputError(
                f"no Ray dashboard answers at {self.address}. `ray dashboard cluster.yaml` or "
                f"`kubectl port-forward` opens a tunnel to it at {_DEFAULT_ADDRESS}"
            ) from None

    def submit(self, name: str, package: bytes) -> None:
        project, cluster = Project.read(), self.client.get("/api/version").json()
        project.require_ray(cluster["ray_version"])
        with tempfile.TemporaryDirectory() as folder:
            environment = check_cluster(self.client, project, cluster["session_name"], Path(folder))
            (archive := Path(folder, "job.zip")).write_bytes(package)
            self.client.submit_job(
                submission_id=name,
                entrypoint=environment.command(_ENTRY_MODULE),
                runtime_env={
                    **environment.runtime_env(project, Path(folder)),
                    "working_dir": archive,
                    "env_vars": RAY_SETTINGS | _JOB_SETTINGS,
                },
                metadata=_METADATA,
            )

    def status(self, name: str) -> JobStatus:
        job = self._job(name)
        status, last_output = self._written_status(name, job), ""
        if _state(job) not in ACTIVE_STATES and not status.run:
            output = self.client.get_job_logs(name).strip() or job.message or ""
            last_output = output.rpartition("\n")[2]
        return status.model_copy(update={"state": _state(job), "last_output": last_output})

    def stop(self, name: str) -> bool:
        if was_active := _state(self._job(name)) in ACTIVE_STATES:
            self.client.stop_job(name)
        while _state(self._job(name)) in ACTIVE_STATES:
            time.sleep(self.poll_seconds)
        return was_active

    def open_run(self, name: str) -> RunOrSweepFolder:
        job = self._job(name)
        if (path := self._written_status(name, job).run) is None:
            raise InputError(f"the job {name} has no run yet")
        if is_url(path):
            return open_run_or_sweep(locate(path))
        on_head = open_run_or_sweep(self._jobs_folder(job) / name / PurePosixPath(path).name)
        # This machine may mount the same storage, or have another run at the same path.
        with suppress(InputError, OSError):
            here = open_run_or_sweep(Path(path))
            if here.started() == on_head.started():
                return here
        return on_head

    def read_predictions(self, name: str) -> bytes:
        return (self._jobs_folder(self._job(name)) / name / PREDICTIONS_FILE).read_bytes()

    def list_jobs(self) -> list[JobSummary]:
        jobs: list[Any] = [job for job in self.client.list_jobs() if job.metadata == _METADATA]
        return [
            JobSummary(job.submission_id, _state(job), datetime.fromtimestamp(job.start_time / 1e3))
            for job in sorted(jobs, key=lambda job: job.start_time)
        ]

    def _job(self, name: str) -> Any:
        with suppress(FileNotFoundError):
            return self.client.get_job_info(quote(name, safe=""))
        raise InputError(f"{self.address} has no job '{name}'; `list --address` shows its jobs")

    def _jobs_folder(self, job: Any) -> RemotePath:
        store = _LogStore(self.client, job.driver_node_id)
        return RemotePath(store, PurePosixPath(JOBS_FOLDER), f"{self.address}/")

    def _written_status(self, name: str, job: Any) -> JobStatus:
        if not job.driver_node_id:
            return _status_before_start(job)
        return read_record(self._jobs_folder(job) / f"{name}.json", JobStatus) or JobStatus()


def _status_before_start(job: Any) -> JobStatus:
    """Describe a job whose environment Ray is still setting up, or has failed to."""
    if job.error_type == "RUNTIME_ENV_SETUP_FAILURE":
        return JobStatus(refusal=describe_failed_setup("the cluster's head", job.message))
    if packages := job.runtime_env.get("pip", {}).get("packages"):
        names = some_of([each.partition("==")[0] for each in packages])
        return JobStatus(notice=f"Giving the job the packages that the cluster lacks: {names}")
    return JobStatus()


def _state(job: Any) -> str:
    return str(job.status.value).lower()


class _SubmissionClient(JobSubmissionClient):
    """Ray's client, on a connection of our own.

    Ray's has no timeout, lets RAY_ADDRESS override the address that it is given, sends the token
    to any proxy that the environment names, and raises a `RuntimeError` for every refusal.
    """

    def __init__(self, address: str) -> None:
        headers: Any = {"Authorization": f"Bearer {token}" if (token := _token()) else None}
        # This skips the constructor that reads RAY_ADDRESS.
        super(JobSubmissionClient, self).__init__(address, headers=headers)
        self.address, self.session = address, requests.Session()
        self.session.headers.update(headers)
        # A proxy cannot reach this machine's end of a tunnel anyway.
        self.session.trust_env = urlsplit(address).hostname not in ("127.0.0.1", "localhost")
        for name in _UPLOAD_LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)

    def get(self, endpoint: str, **query: Any) -> requests.Response:
        """Start to download from an endpoint that Ray's client has no method for."""
        response = self._do_request("GET", endpoint, params=query, stream=True)
        return response if response.ok else self._raise_error(response)

    def _do_request(
        self, method: str, endpoint: str, *, json_data: Any = None, **options: Any
    ) -> requests.Response:
        url = self.address + endpoint
        return self.session.request(method, url, json=json_data, timeout=_TIMEOUTS, **options)

    def _raise_error(self, r: requests.Response) -> NoReturn:
        reason = r.text.strip().rpartition("\n")[2]
        kind: type[OSError] = PermissionError if r.status_code in (401, 403) else OSError
        if r.status_code == 404 or "A file is not found" in reason:
            kind = FileNotFoundError
        raise kind(f"{self.address} answered {r.status_code}: {reason}")


def _token() -> str | None:
    """Read the token where Ray looks for it. Ray's client sends it only under RAY_AUTH_MODE."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    with suppress(FileNotFoundError):
        file = os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token"
        return Path(file).read_text(encoding="utf-8").strip()
    return None


@dataclass(frozen=True)
class _LogStore(RemoteFileSystem):
    """A node's log folder, as a read-only store."""

    client: _SubmissionClient
    node: str

    def read(self, key: str) -> Iterator[bytes]:
        query, chunk = {"node_id": self.node, "filename": key, "lines": -1}, b""
        with self.client.get("/api/v0/logs/file", **query) as response:
            for chunk in response.iter_content(1 << 20):
                yield chunk
        # A file that is not there may come as an empty one, and a record is never empty.
        if not chunk and (key.endswith(".json") or not self._matches(glob.escape(key))):
            raise FileNotFoundError(f"the cluster's head has no {key}")

    def files(self, prefix: str) -> dict[str, str]:
        return dict.fromkeys(self._matches(f"{glob.escape(prefix)}/**/*"), "")

    def _matches(self, pattern: str) -> list[str]:
        answer = self.client.get("/api/v0/logs", node_id=self.node, glob=pattern).json()
        groups = answer["data"]["result"].values()
        return [name for names in groups for name in names if not name.endswith("/")]
