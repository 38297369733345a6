"""Runs a Slurm job's request on its first node. `launchers/slurm/batch.py` starts this."""

import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.cli.head import HeadJob
from orchestrator.cli.main import INTERRUPTED
from orchestrator.errors import InputError
from orchestrator.launchers.base import Launcher
from orchestrator.launchers.jobs import BatchPrediction, JobRequest, Resumption, Submission
from orchestrator.launchers.local import LocalLauncher
from orchestrator.launchers.slurm.allocation import node_count, ray_on_all_nodes
from orchestrator.launchers.slurm.folder import JobFolder
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.sweep import RunOrSweepFolder, SweepFolder, open_run_or_sweep
from orchestrator.runs.trust import trusted_digests
from orchestrator.startup import collect_garbage_rarely, exiting_quickly
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location, absolute
from orchestrator.workflows.attempts import clear_aborted_start


class SlurmHeadJob(HeadJob):
    """Trains as on the user's own machine if the job has one node, and otherwise starts a Ray."""

    def __init__(self, folder: JobFolder) -> None:
        super().__init__(folder.name, folder.path.parent)
        self.folder, self.submission = folder, folder.submission()
        self.base_folder = self.submission.working_folder
        # A requeued job starts with a new status, and keeps only the path of its run.
        self.update_status(run=folder.status().run)

    def request(self) -> JobRequest:
        """Return the job's request or, if an earlier start began its run, one to resume that."""
        request = self.folder.request()
        if self.status.run is None:
            return request
        # The earlier start has already applied any new total of epochs or trials to the run.
        task = Resumption(
            run=self.status.run,
            epochs=None,
            trials=None,
            overrides=request.task.overrides if isinstance(request.task, Resumption) else {},
            trusted_digests=trusted_digests(),
            trust_code=isinstance(request.task, Resumption) and request.task.trust_code,
        )
        return JobRequest(job=self.name, task=task)

    def run(self, request: JobRequest) -> RunOrSweepFolder:
        """Take over any folder that an earlier start made but did not report, and then run."""
        if isinstance(request.task, Submission):
            path = absolute(request.task.folder(self.name, self.base_folder))
            if self._claim_file(path).exists():
                if (
                    RunFolder(path).manifest_file.exists()
                    or SweepFolder(path).manifest_file.exists()
                ):
                    self.link(open_run_or_sweep(path))
                    return super().run(self.request())
                clear_aborted_start(path)
                self._claim_file(path).unlink()
        return super().run(request)

    def claim(self, path: Location) -> None:
        """Mark the folder until it is reported, as another job may have been given the same one."""
        write_text(self._claim_file(path), "")

    def link(self, folder: RunOrSweepFolder) -> None:
        super().link(folder)
        self._claim_file(folder.path).unlink(missing_ok=True)

    def _claim_file(self, path: Location) -> Location:
        return path / f".claimed-by-{self.name}"

    @contextmanager
    def workers_for(self, request: JobRequest) -> Iterator[None]:
        if (marker := self.submission.marker) and not marker.exists():
            raise InputError(
                f"the node {socket.gethostname()} cannot see the login node's {marker.parent}, "
                f"where the run would be stored. Name a folder that all nodes mount, with --out or "
                f"--storage"
            )
        if node_count() == 1 and not isinstance(request.task, BatchPrediction):
            yield
            return
        with ray_on_all_nodes(self.folder.ray_logs, lambda why: self.update_status(failure=why)):
            yield

    def launcher(self, submission: Submission | None) -> Launcher:
        if node_count() == 1:
            return LocalLauncher()
        from orchestrator.launchers.ray.allocation import AllocationLauncher

        return AllocationLauncher(submission, self.announce)


def _interrupt_once(*_: object) -> None:
    """Slurm and the batch process both send SIGTERM, so the second one is ignored."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


@exiting_quickly()
def main() -> None:
    """Run the job whose folder is the argument."""
    collect_garbage_rarely()
    try:
        signal.signal(signal.SIGTERM, _interrupt_once)
        job = SlurmHeadJob(JobFolder(Path(sys.argv[1])))
        # The request names the package's files by relative paths.
        os.chdir(job.folder.package)
        sys.exit(job.execute(job.request()))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
