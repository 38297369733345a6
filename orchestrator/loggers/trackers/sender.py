"""The process that talks to one tracker, for all the run folders that its parent names.

A process, unlike a thread, can be ended when a tracker hangs. It also keeps the tracker's library,
with its slow import, its global state and its output, out of the user's program.
"""

import os
import re
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TextIO

from orchestrator.errors import RunError
from orchestrator.loggers.trackers.base import Tracker
from orchestrator.loggers.trackers.folder_mirror import FolderMirror
from orchestrator.loggers.trackers.messages import Activity, Outcome, Report, Request
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.loggers import Mlflow, TrackerSpec
from orchestrator.storage.locations import locate

_SECONDS_BETWEEN_UPDATES, _SECONDS_BETWEEN_RETRIES = 3, 15
_SECONDS_WITHOUT_PARENT = 30
_PROBLEMS = {
    r"ModuleNotFoundError": "a package that it needs is not installed",
    r"\b40[13]\b|UNAUTHENTICATED|PERMISSION_DENIED|Authentication|API key": (
        "the credentials are missing or were refused"
    ),
    r"timed out|Timeout": "it did not answer",
    r"ConnectionError|Max retries|\b50[234]\b": "it could not be reached",
}


class Sender:
    """Updates each folder every few seconds, and once more when it is asked to finish."""

    def __init__(self, kind: str, reports: TextIO) -> None:
        self.kind, self.reports, self.has_failed = kind, reports, False
        self.requests: SimpleQueue[Request | None] = SimpleQueue()
        self.due: dict[str, float] = {}
        self.mirrors: dict[str, FolderMirror] = {}

    def read_requests(self) -> None:
        """Passes the parent's requests on. The input ends when the parent does, however it ends."""
        for line in sys.stdin:
            self.requests.put(Request.model_validate_json(line))
        self.requests.put(None)
        time.sleep(_SECONDS_WITHOUT_PARENT)
        os._exit(1)

    def serve(self) -> None:
        """Works until the parent has gone, and then ends the runs that it has left open."""
        while request := self._next_request():
            self._update(request)
        for path in list(self.due):
            self._update(Request(path=path, is_last=True))

    def _next_request(self) -> Request | None:
        self._report(Activity(is_local=True))
        if not self.due:
            return self.requests.get()
        path = min(self.due, key=self.due.__getitem__)
        try:
            return self.requests.get(timeout=max(self.due[path] - time.monotonic(), 0))
        except Empty:
            return Request(path=path)

    def _update(self, request: Request) -> None:
        path, problem, details = request.path, None, None
        try:
            if path not in self.mirrors:
                folder = RunFolder(locate(path))
                (spec,) = (each for each in folder.spec.loggers if each.kind == self.kind)
                self.mirrors[path] = FolderMirror(folder, self.kind, _connect(spec), self._announce)
            self.mirrors[path].update(is_last=request.is_last)
        except Exception as error:
            problem, details = _describe(error), traceback.format_exc()
        self.has_failed = problem is not None
        pause = _SECONDS_BETWEEN_RETRIES if problem else _SECONDS_BETWEEN_UPDATES
        self.due[path] = time.monotonic() + pause
        if request.is_last:
            del self.due[path]
            self.mirrors.pop(path, None)
        self._report(Outcome(path=path, is_last=request.is_last, problem=problem, details=details))

    def _announce(self, upload_bytes: int) -> None:
        self._report(Activity(is_retry=self.has_failed, upload_bytes=upload_bytes))
        self.has_failed = False  # Another call follows only if this one succeeds.

    def _report(self, content: Outcome | Activity) -> None:
        with suppress(BrokenPipeError):
            print(Report(content=content).model_dump_json(), file=self.reports, flush=True)


def _connect(spec: TrackerSpec) -> Tracker:
    if isinstance(spec, Mlflow):
        from orchestrator.loggers.trackers.mlflow import MlflowTracker

        return MlflowTracker(spec)
    from orchestrator.loggers.trackers.wandb import WandbTracker

    return WandbTracker(spec)


def _describe(error: Exception) -> str:
    """Uses none of a tracker's own text, which can quote a URL with its password."""
    if isinstance(error, RunError):
        return str(error)
    text = f"{type(error).__name__} {error}"
    known = (problem for sign, problem in _PROBLEMS.items() if re.search(sign, text))
    return next(known, f"it failed with {getattr(error, 'error_code', type(error).__name__)}")


def _main() -> None:
    # Schedulers send this to every process of a job, and the run's status is yet to be sent.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The trackers' libraries print, so the reports get a descriptor of their own.
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sender = Sender(sys.argv[1], reports)
    threading.Thread(target=sender.read_requests, daemon=True).start()
    sender.serve()


if __name__ == "__main__":
    _main()
