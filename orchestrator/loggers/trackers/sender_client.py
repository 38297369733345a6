"""Starts a sender, hands it run folders, and decides how long it is worth waiting for."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from orchestrator.loggers.trackers.messages import Activity, Outcome, Report, Request

WORKING_FOLDER_VARIABLE = "ORCHESTRATOR_TRACKER_FOLDER"
"""Where a tracker's relative paths start, if the process's own folder will not last."""
# These are the seconds that the sender gets for one activity, counted from when that began. So a
# tracker that began to hang during training costs no more time at its end.
LOCAL_SECONDS, CALL_SECONDS, RETRY_SECONDS = 60, 10, 3
_UPLOAD_SECONDS, _SLOWEST_BYTES_PER_SECOND = 10, 10**6
_EXIT_SECONDS = 2
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    # A call must not return before the tracker has the data.
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}
# The sender tries again by itself, and MLflow's own retries would hide a failure for minutes.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
# These would tie our runs to a W&B run or agent that the user's own program has.
_NOT_INHERITED = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")

_logger = logging.getLogger("orchestrator.trackers")


class SenderClient:
    """The workflow's side of one sender. Any thread may call it."""

    def __init__(self, kind: str) -> None:
        inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
        import_paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "orchestrator.loggers.trackers.sender", kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**_DEFAULTS, **inherited, **_SETTINGS, "PYTHONPATH": import_paths},
            cwd=os.environ.get(WORKING_FOLDER_VARIABLE),
            encoding="utf-8",
            start_new_session=True,  # It must outlive a Ctrl-C, to send that status.
        )
        self.changed = threading.Condition()
        self.outcomes: dict[str, Outcome] = {}
        self.deadline, self.upload_deadline = time.monotonic() + LOCAL_SECONDS, 0.0
        self.is_local, self.has_ended, self.was_given_up = True, False, False
        threading.Thread(target=self._read_reports, daemon=True).start()

    def request(self, path: str, *, is_last: bool = False) -> None:
        """Asks the sender to follow a folder, or to finish with it. It does not wait."""
        assert self.process.stdin
        with self.changed, suppress(BrokenPipeError):
            if self.is_local:  # It may have been idle for any time.
                self.deadline = time.monotonic() + LOCAL_SECONDS
            if not is_last:
                self.outcomes.pop(path, None)
            line = Request(path=path, is_last=is_last).model_dump_json()
            print(line, file=self.process.stdin, flush=True)

    def wait(self, path: str, until: float) -> str | None:
        """Waits for a folder's last update, and returns why it is incomplete, if it is.

        It gives up when the sender hangs, or at the time `until`, unless a model is on its way.
        """
        with self.changed:
            while not ((outcome := self.outcomes.get(path)) and outcome.is_last):
                limit = max(until, self.upload_deadline)
                seconds = min(self.deadline, limit) - time.monotonic()
                if self.has_ended:
                    return "the process that sends to it has died"
                if seconds <= 0:
                    self.was_given_up = True
                    if limit < self.deadline:
                        return "it is too slow"
                    return (outcome and outcome.problem) or "it did not answer"
                self.changed.wait(seconds)
            return self.outcomes.pop(path).problem

    def close(self) -> None:
        """Ends the sender, and whatever the tracker's library has started."""
        assert self.process.stdin
        children = []
        with suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children(recursive=True)
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0 if self.was_given_up else _EXIT_SECONDS)
        self.process.kill()
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        self.process.wait()

    def _read_reports(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.endswith("\n"):  # A kill may cut the last one short.
                    self._receive(Report.model_validate_json(line).content)
        with self.changed:
            self.has_ended = True
            self.changed.notify_all()

    def _receive(self, report: Outcome | Activity) -> None:
        with self.changed:
            if isinstance(report, Outcome):
                self.outcomes[report.path] = report
                if report.details:
                    _logger.debug("Sending %s failed:\n%s", report.path, report.details)
            else:
                self.is_local = report.is_local
                call = RETRY_SECONDS if report.is_retry else CALL_SECONDS
                size = report.upload_bytes
                upload = _UPLOAD_SECONDS + size / _SLOWEST_BYTES_PER_SECOND if size else 0
                self.deadline = (
                    time.monotonic() + (LOCAL_SECONDS if self.is_local else call) + upload
                )
                if upload:
                    self.upload_deadline = self.deadline
            self.changed.notify_all()
