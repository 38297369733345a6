"""The entry point of the jobs that `submit`, `resume` and `predict` start on a cluster's head."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.cli.main import BAD_INPUT, FAILED
from orchestrator.errors import InputError, explain, printable
from orchestrator.inference.chunks import write_results
from orchestrator.launchers import jobs
from orchestrator.launchers.jobs import BatchPrediction, JobRequest, JobStatus, Submission
from orchestrator.launchers.ray.cluster import RayClusterLauncher, join_cluster
from orchestrator.launchers.ray.predict import predict_on_cluster
from orchestrator.launchers.ray.runtime import JOBS_FOLDER, SCRATCH_VARIABLE
from orchestrator.reporting.console import TextConsole
from orchestrator.reporting.live import watching
from orchestrator.reporting.summary import describe_unfinished, show_closing
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.results import read_result
from orchestrator.runs.trust import models_of, require_trusted
from orchestrator.spec.loading import SpecOrigin, load_spec
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import Location, RemotePath, files_under, locate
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
        assert not isinstance(task, BatchPrediction)
        launcher = RayClusterLauncher(task if isinstance(task, Submission) else None, self.announce)
        workflow = TrainWorkflow(launcher, watching=self._watching)
        if isinstance(task, Submission):
            out = self._folder_for(task)
            return workflow.submit(
                load_spec(task.spec)[0], SpecOrigin(**task.origin), out, out.parent
            )
        folder = self._open_run(task.run)
        if not task.trust_code:
            require_trusted(models_of(folder), task.trusted_digests)
        return folder, workflow.resume(folder, task.epochs, task.trials, task.overrides)

    def predict(self, task: BatchPrediction) -> None:
        """Have the workers label the inputs, and store the predictions for the client."""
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
            folder = self._open_run(task.run)
        except (InputError, OSError) as error:
            raise InputError(f"{too_big}on the cluster's head, {error}") from None
        trusted = None if task.trust_code else task.trusted_digests
        model = prediction_files(folder, task.top, trusted)
        if task.weights_digest and task.weights_digest != weights_digest(model):
            raise InputError(f"{too_big}the cluster's {task.run} has other weights")
        if not task.weights_digest:
            self.update_status(warning=describe_unfinished(folder.path, read_result(folder)))
        return model

    def _open_run(self, run: str) -> RunFolder:
        """Open an earlier job's run, or a folder."""
        earlier = read_record(self.jobs_folder / f"{Path(run).name}.json", JobStatus)
        path = earlier.run if earlier and earlier.run and "/" not in run else run
        return RunFolder.open(locate(path))

    def _folder_for(self, task: Submission) -> Location:
        out = task.out and locate(task.out)
        storage = task.storage or os.environ.get(jobs.STORAGE_VARIABLE)
        if isinstance(out, RemotePath) or (out and not storage and _can_make(out)):
            return out
        parent = locate(storage or "~/runs")
        return (Path.home() / parent if isinstance(parent, Path) else parent) / self.name


def _can_make(folder: Path) -> bool:
    """A path on the user's machine may be one that the head's user cannot write to."""
    return os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK)


def main() -> int:
    """Run the request in the job's working folder, and return the exit status."""
    request = JobRequest.model_validate_json(Path(jobs.REQUEST_FILE).read_bytes())
    job = HeadJob(request.job, join_cluster())
    # The Jobs API stops a job with this signal. Joining the cluster sets Ray's own handler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as os.environ[SCRATCH_VARIABLE]:
        try:
            if isinstance(request.task, BatchPrediction):
                job.predict(request.task)
                return 0
            folder, result = job.run(request)
        except InputError as error:
            print(printable(f"error: {error}"))
            job.update_status(refusal=str(error))
            return BAD_INPUT
        except Exception as error:
            job.update_status(failure=explain(error))
            raise
    job.link(folder)
    show_closing(TextConsole(sys.stdout), folder, result)
    return 0 if result.status == "finished" else FAILED


if __name__ == "__main__":
    sys.exit(main())
