"""Runs a `submit`, `resume` or `predict` on a cluster's head. It is a Ray job's entry point.

Ray is imported late, because a Slurm job on one node does not use it, and a job on several nodes
must configure it before the import.
"""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from orchestrator.cli.main import BAD_INPUT, FAILED
from orchestrator.errors import InputError, explain, printable
from orchestrator.inference.chunks import write_results
from orchestrator.launchers import jobs
from orchestrator.launchers.base import Launcher
from orchestrator.launchers.jobs import BatchPrediction, JobRequest, JobStatus, Submission
from orchestrator.launchers.ray.runtime import JOBS_FOLDER, SCRATCH_VARIABLE
from orchestrator.loggers.trackers.sender_client import WORKING_FOLDER_VARIABLE
from orchestrator.reporting.console import TextConsole
from orchestrator.reporting.summary import describe_unfinished, show_closing
from orchestrator.reporting.sweep import show_sweep, watching_either
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Status
from orchestrator.runs.results import read_result
from orchestrator.runs.sweep import RunOrSweepFolder, SweepFolder, open_run_or_sweep
from orchestrator.runs.trust import models_of, require_trusted
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import Location, absolute, files_under, locate
from orchestrator.workflows.sweep import SweepWorkflow
from orchestrator.workflows.train import TrainWorkflow


class HeadJob:
    """Runs a request, and keeps its `JobStatus` in a folder that the client can read."""

    def __init__(self, name: str, jobs_folder: Path) -> None:
        self.name, self.jobs_folder, self.status = name, jobs_folder, JobStatus()
        self.base_folder = Path.home()
        """The folder to which runs/, or any other relative storage path, is relative."""
        (jobs_folder / name).mkdir(parents=True, exist_ok=True)

    def execute(self, request: JobRequest) -> int:
        """Carry out any request, tell the client what went wrong, and return the exit status."""
        # Trackers must not write into the job's working folder, which is deleted at its end.
        os.environ[WORKING_FOLDER_VARIABLE] = str(self.base_folder)
        try:
            with self.workers_for(request):
                if isinstance(request.task, BatchPrediction):
                    self.predict(request.task)
                    return 0
                folder = self.run(request)
        except InputError as error:
            print(printable(f"error: {error}"))
            self.update_status(refusal=str(error))
            return BAD_INPUT
        except Exception as error:
            self.update_status(failure=explain(error))
            raise
        self.link(folder)
        return 0 if _show_end(folder) == "finished" else FAILED

    def workers_for(self, request: JobRequest) -> AbstractContextManager[None]:
        """Provide the nodes while the request runs. Those of a Ray cluster are there already."""
        return nullcontext()

    def launcher(self, submission: Submission | None) -> Launcher:
        """Return the launcher that trains on those nodes."""
        from orchestrator.launchers.ray.cluster import RayClusterLauncher

        return RayClusterLauncher(submission, self.announce)

    def update_status(self, **changes: Any) -> None:
        """Change some fields of the status that the client reads."""
        self.status = self.status.model_copy(update=changes)
        write_record(jobs.status_file(self.jobs_folder, self.name), self.status)

    def announce(self, text: str) -> None:
        """Tell the client what the job is waiting for."""
        if text != self.status.notice:
            print(text, flush=True)
            self.update_status(notice=text)

    @contextmanager
    def _watching(self, folder: RunOrSweepFolder) -> Iterator[None]:
        self.link(folder)
        with watching_either(folder, sys.stdout):
            yield

    def claim(self, path: Location) -> None:
        """Mark a new folder as this job's. A Ray job never starts again, so it needs no mark."""

    def link(self, folder: RunOrSweepFolder) -> None:
        """Tell the client where the run is, and let the dashboard serve a local one."""
        if isinstance(folder.path, Path):
            with suppress(FileExistsError):
                (self.jobs_folder / self.name / folder.path.name).symlink_to(folder.path)
        self.update_status(run=str(folder.path))

    def run(self, request: JobRequest) -> RunOrSweepFolder:
        """Submit or resume the run or the sweep, as the request asks."""
        task = request.task
        assert not isinstance(task, BatchPrediction)
        launcher = self.launcher(task if isinstance(task, Submission) else None)
        single = TrainWorkflow(launcher, watching=self._watching, on_new_folder=self.claim)
        several = SweepWorkflow(single, self._watching)
        if isinstance(task, Submission):
            out, specs = (
                absolute(task.folder(self.name, self.base_folder)),
                [each.load() for each in task.specs],
            )
            if task.is_sweep:
                return several.submit(specs, out, out.parent)
            return single.submit(*specs[0], out, out.parent)[0]
        folder = open_run_or_sweep(absolute(self._find(task.run)))
        if not task.trust_code:
            require_trusted(models_of(folder), task.trusted_digests)
        changes = task.epochs, task.trials, task.overrides
        if isinstance(folder, SweepFolder):
            several.resume(folder, *changes)
        else:
            single.resume(folder, *changes)
        return folder

    def predict(self, task: BatchPrediction) -> None:
        """Have the workers label the inputs, and store the predictions for the client."""
        from orchestrator.launchers.ray.predict import predict_on_cluster

        self.update_status(labelled=(0, 0))
        model = self._model_for(task)
        results = predict_on_cluster(
            task, model, self.announce, lambda *counts: self.update_status(labelled=counts)
        )
        write_results(self.jobs_folder / self.name / jobs.PREDICTIONS_FILE, results)

    def _model_for(self, task: BatchPrediction) -> dict[str, bytes]:
        if task.run is None:  # The client has checked the run that it sent.
            carried = Path(jobs.CARRIED_RUN)
            return {name: (carried / name).read_bytes() for name in files_under(carried)}
        from orchestrator.inference.predictor import prediction_files, weights_digest

        too_big = "the model is too big to send with the job, and " if task.weights_digest else ""
        try:
            folder = RunFolder.open(self._find(task.run))
        except (InputError, OSError) as error:
            raise InputError(f"{too_big}on the cluster's head, {error}") from None
        trusted = None if task.trust_code else task.trusted_digests
        model = prediction_files(folder, task.top, trusted)
        if task.weights_digest and task.weights_digest != weights_digest(model):
            raise InputError(f"{too_big}the cluster's {task.run} has other weights")
        if not task.weights_digest:
            self.update_status(warning=describe_unfinished(folder.path, read_result(folder)))
        return model

    def _find(self, run: str) -> Location:
        """Return the run folder of the job with this name, or else take the name as a path."""
        earlier = read_record(jobs.status_file(self.jobs_folder, Path(run).name), JobStatus)
        path = earlier.run if earlier and earlier.run and "/" not in run else run
        return locate(path)


def _show_end(folder: RunOrSweepFolder) -> Status:
    """Print the closing summary into the job's log, and return how the work ended."""
    if isinstance(folder, SweepFolder):
        show_sweep(TextConsole(sys.stdout), folder, sweep := folder.result())
        return sweep.status
    show_closing(TextConsole(sys.stdout), folder, result := read_result(folder))
    return result.status


def main() -> int:
    """Run the request in a Ray job's working folder, and return the exit status."""
    from orchestrator.launchers.ray.cluster import join_cluster

    request = JobRequest.model_validate_json(Path(jobs.REQUEST_FILE).read_bytes())
    job = HeadJob(request.job, join_cluster() / JOBS_FOLDER)
    # The Jobs API stops a job with this signal. Joining the cluster sets Ray's own handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as os.environ[SCRATCH_VARIABLE]:
        return job.execute(request)


if __name__ == "__main__":
    sys.exit(main())
