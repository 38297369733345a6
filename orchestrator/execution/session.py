"""What the processes of a private Ray agree on. They form one POSIX session."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

FAILURE_FILE = "failure.txt"
USER_HOME_VARIABLE = "ORCHESTRATOR_USER_HOME"
SCRATCH_VARIABLE = "ORCHESTRATOR_SCRATCH"
_PATIENCE_SECONDS = 10


def restore_user_home() -> None:
    """Ray's daemons get a private home, but training code must find the user's caches."""
    os.environ["HOME"] = os.environ[USER_HOME_VARIABLE]


def scratch_folder() -> Path:
    """For Ray's own files. It goes when the session does."""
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
