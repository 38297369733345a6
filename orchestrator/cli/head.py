"""The entry point of the job that `submit` and `resume` start on a Ray cluster's head."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.cli.main import BAD_INPUT, FAILED
from orchestrator.errors import InputError, printable
from orchestrator.launchers import jobs
from orchestrator.launchers.jobs import JobRequest, JobStatus, Submission
from orchestrator.launchers.ray.cluster import RayClusterLauncher, join_cluster
from orchestrator.launchers.ray.runtime import JOBS_FOLDER, SCRATCH_VARIABLE
from orchestrator.reporting.console import TextConsole
from orchestrator.reporting.live import watching
from orchestrator.reporting.summary import show_closing
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.trust import models_of, require_trusted
from orchestrator.spec.loading import SpecOrigin, load_spec
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import Location, RemotePath, locate
from orchestrator.workflows.train import TrainWorkflow


class HeadJob:
    """Runs a request, and keeps its `JobStatus` in the head's log folder for the client."""

    def __init__(self, name: str, logs: Path) -> None:
        self.name, self.jobs_folder, self.status = name, logs / JOBS_FOLDER, JobStatus()
        (self.jobs_folder / name).mkdir(parents=True)

    def update_status(self, **changes: Any) -> None:
        """Change some fields of the status that the client reads."""
        self.status = self.status.model_copy(update=changes)
        write_record(self.jobs_folder / f"{self.name}.json", self.status)

    def announce(self, text: str) -> None:
        """Tell the client what the job is waiting for."""
        if text != self.status.notice:
            print(text, flush=True)
            self.update_status(notice=text)

    @contextmanager
    def _watching(self, folder: RunFolder) -> Iterator[None]:
        self.link(folder)
        with watching(folder, sys.stdout):
            yield

    def link(self, folder: RunFolder) -> None:
        """Tell the client where the run is, and let the dashboard serve a local one."""
        if isinstance(folder.path, Path):
            with suppress(FileExistsError):
                (self.jobs_folder / self.name / folder.path.name).symlink_to(folder.path)
        self.update_status(run=str(folder.path))

    def run(self, request: JobRequest) -> tuple[RunFolder, Result]:
        """Submit or resume the run, as the request asks."""
        task = request.task
        launcher = RayClusterLauncher(task if isinstance(task, Submission) else None, self.announce)
        workflow = TrainWorkflow(launcher, watching=self._watching)
        if isinstance(task, Submission):
            out = self._folder_for(task)
            return workflow.submit(
                load_spec(task.spec)[0], SpecOrigin(**task.origin), out, out.parent
            )
        earlier = read_record(self.jobs_folder / f"{Path(task.run).name}.json", JobStatus)
        path = earlier.run if earlier and earlier.run and "/" not in task.run else task.run
        folder = RunFolder.open(locate(path))
        if not task.trust_code:
            require_trusted(models_of(folder), task.trusted_digests)
        return folder, workflow.resume(folder, task.epochs, task.trials, task.overrides)

    def _folder_for(self, task: Submission) -> Location:
        out = task.out and locate(task.out)
        storage = task.storage or os.environ.get(jobs.STORAGE_VARIABLE)
        if isinstance(out, RemotePath) or (out and not storage):
            return out
        parent = locate(storage or "~/runs")
        return (Path.home() / parent if isinstance(parent, Path) else parent) / self.name


def main() -> int:
    """Run the request in the job's working folder, and return the exit status."""
    request = JobRequest.model_validate_json(Path(jobs.REQUEST_FILE).read_bytes())
    job = HeadJob(request.job, join_cluster())
    # The Jobs API stops a job with this signal. Joining the cluster sets Ray's own handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as os.environ[SCRATCH_VARIABLE]:
        try:
            folder, result = job.run(request)
        except InputError as error:
            print(printable(f"error: {error}"))
            job.update_status(refusal=str(error))
            return BAD_INPUT
    job.link(folder)
    show_closing(TextConsole(sys.stdout), folder, result)
    return 0 if result.status == "finished" else FAILED


if __name__ == "__main__":
    sys.exit(main())
