"""What the processes of one job on Ray agree on. On a private Ray they form one POSIX session."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

FAILURE_FILE = "failure.txt"
USER_HOME_VARIABLE = "ORCHESTRATOR_USER_HOME"
SCRATCH_VARIABLE = "ORCHESTRATOR_SCRATCH"
RAY_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # The run folder is the record, so Tune need not keep its own.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
}
_PATIENCE_SECONDS = 10


def restore_user_home() -> None:
    """Ray's daemons get a private home, but training code must find the user's caches."""
    if home := os.environ.get(USER_HOME_VARIABLE):
        os.environ["HOME"] = home


def scratch_folder() -> Path:
    """For Ray's own files. A cluster's workers inherit none, so they make their own."""
    if SCRATCH_VARIABLE not in os.environ:
        os.environ[SCRATCH_VARIABLE] = tempfile.mkdtemp(prefix="orchestrator-")
    return Path(os.environ[SCRATCH_VARIABLE])


def end_session(leader: int) -> None:
    """Kills the session's other processes. All that matters is in the run folder by then."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Again and again, as the raylet may be starting a worker at this moment.
    while (members := _members(leader)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)


def _members(leader: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            is_member = process.pid != os.getpid() and os.getsid(process.pid) == leader
            if is_member and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members
