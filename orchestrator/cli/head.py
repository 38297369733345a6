"""The job that `submit --address` and `resume --address` start on a cluster's head."""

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
from orchestrator.launchers.ray.cluster import RayClusterLauncher
from orchestrator.launchers.ray.job_messages import (
    BOARD,
    REQUEST_FILE,
    STORAGE_VARIABLE,
    JobStatus,
    Request,
    Submission,
)
from orchestrator.launchers.ray.nodes import join_cluster
from orchestrator.launchers.ray.session import SCRATCH_VARIABLE
from orchestrator.reporting.console import TextConsole
from orchestrator.reporting.live import watching
from orchestrator.reporting.summary import show_closing
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.trust import models_of, require_trusted
from orchestrator.spec.loading import Origin, load_spec
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import Location, Remote, locate
from orchestrator.workflows.train import TrainWorkflow


class _Job:
    def __init__(self, name: str, logs: Path) -> None:
        self.name, self.board, self.job_status = name, logs / BOARD, JobStatus()
        (self.board / name).mkdir(parents=True)

    def post(self, **news: Any) -> None:
        self.job_status = self.job_status.model_copy(update=news)
        write_record(self.board / f"{self.name}.json", self.job_status)

    def announce(self, text: str) -> None:
        if text != self.job_status.notice:
            print(text, flush=True)
            self.post(notice=text)

    @contextmanager
    def showing(self, folder: RunFolder) -> Iterator[None]:
        self.link(folder)
        with watching(folder, sys.stdout):
            yield

    def link(self, folder: RunFolder) -> None:
        if isinstance(folder.path, Path):
            with suppress(FileExistsError):
                (self.board / self.name / folder.path.name).symlink_to(folder.path)
        self.post(run=str(folder.path))

    def carry_out(self, request: Request) -> tuple[RunFolder, Result]:
        task = request.task
        site = RayClusterLauncher(task if isinstance(task, Submission) else None, self.announce)
        launcher = TrainWorkflow(site, watching=self.showing)
        if isinstance(task, Submission):
            out = self._folder_for(task)
            return launcher.submit(load_spec(task.spec)[0], Origin(**task.origin), out, out.parent)
        earlier = read_record(self.board / f"{Path(task.run).name}.json", JobStatus)
        place = earlier.run if earlier and earlier.run and "/" not in task.run else task.run
        folder = RunFolder.open(locate(place))
        if not task.trust_code:
            require_trusted(models_of(folder), task.trusted_digests)
        return folder, launcher.resume(folder, task.epochs, task.trials, task.overrides)

    def _folder_for(self, task: Submission) -> Location:
        out, storage = (
            task.out and locate(task.out),
            task.storage or os.environ.get(STORAGE_VARIABLE),
        )
        if isinstance(out, Remote) or (out and not storage):
            return out
        parent = locate(storage or "~/runs")
        return (Path.home() / parent if isinstance(parent, Path) else parent) / self.name


def main() -> int:
    request = Request.model_validate_json(Path(REQUEST_FILE).read_bytes())
    job = _Job(request.job, join_cluster())
    # After Ray has set its own. The Jobs API stops a job with this signal.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as os.environ[SCRATCH_VARIABLE]:
        try:
            folder, result = job.carry_out(request)
        except InputError as error:
            print(printable(f"error: {error}"))
            job.post(refusal=str(error))
            return BAD_INPUT
    job.link(folder)
    show_closing(TextConsole(sys.stdout), folder, result)
    return 0 if result.status == "finished" else FAILED


if __name__ == "__main__":
    sys.exit(main())
