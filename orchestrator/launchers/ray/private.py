"""Starts a Ray for one command: loopback only, behind a token, silent, and gone afterwards.

Ray's privacy rests on an environment that must be set before it is imported, so its driver is a
child process, which runs this module. That also keeps Ray's logs, signal handlers and daemons out
of the caller's program.
"""

import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import psutil

from orchestrator.data.cache_folder import CACHE_VARIABLE, cache_root
from orchestrator.errors import RunError, WriteError, explain
from orchestrator.launchers.ray import compat, runtime
from orchestrator.launchers.ray.private_node import import_ray_libraries, start_node
from orchestrator.runs.records.run import Placement
from orchestrator.startup import collect_garbage_rarely
from orchestrator.storage.files import write_copy
from orchestrator.storage.locations import Location
from orchestrator.training.user_callbacks import CallbackList

T = TypeVar("T")
_KILL_SECONDS = 10
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVACY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",  # Pretrained weights have been fetched by now.
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


class PrivateRay:
    """A Ray that starts with the first call, which must come inside `sized_for`."""

    def __init__(self, callbacks: CallbackList) -> None:
        self.callbacks = callbacks
        self.connection: Connection | None = None
        self.has_node = False
        self.cleanup = ExitStack()

    def preload(self) -> None:
        """Start the driver, so that it imports Ray while the caller is still planning the run."""
        self.connection = self._start_driver()

    @contextmanager
    def sized_for(self, placements: Sequence[Placement], logs: Location) -> Iterator[Self]:
        """Be large enough for any of these placements, and end with the block."""
        self.placements, self.logs = placements, logs
        with closing(self):
            yield self

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in Ray's driver, and return its result."""
        try:
            self.connection = self.connection or self._start_driver()
            if not self.has_node:
                self.has_node = True
                if self.callbacks:
                    self.callbacks.save(self.scratch / runtime.CALLBACKS_FILE)
                self.call(start_node, self.placements)
            self.connection.send((function, arguments))
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            driver = self.driver
            self.close()
            raise RunError(
                f"Ray's driver died with status {driver.returncode}; see {self.logs}"
            ) from None
        except BaseException:
            self.close()  # After Ctrl-C, the workers must stop writing before a result is.
            raise
        if error is not None:
            self.close()  # Workers of the failed call may be left, so a next one starts afresh.
            raise RunError(error)
        return cast("T", result)

    def close(self) -> None:
        """Keep Ray's logs, and leave none of its processes behind."""
        try:
            self.cleanup.close()
        finally:
            self.connection, self.has_node = None, False

    def _start_driver(self) -> Connection:
        enter = self.cleanup.enter_context
        # TMPDIR is not used, as there the paths of Ray's sockets can pass the system's limit.
        scratch = Path(enter(tempfile.TemporaryDirectory(prefix="orchestrator-", dir="/tmp")))
        self.scratch = scratch
        ours, theirs = Pipe()
        self.cleanup.callback(ours.close)
        with theirs, (scratch / "job.log").open("wb") as log:
            self.driver = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # It closes when we die, however we die.
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                cwd=scratch,
                # NumPy would start threads before the fork. PyTorch's count is set later.
                env=private_environment(scratch) | {"OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
        enter(self.driver)
        self.cleanup.callback(lambda: _keep_logs(scratch, self.logs) if self.has_node else None)
        # Ray's orderly shutdown takes seconds.
        self.cleanup.callback(end_session, self.driver.pid)
        return ours


def private_environment(scratch: Path) -> dict[str, str]:
    """Return the variables that make a Ray private, with `scratch` as its home folder."""
    compat.disable_cloud_probe(scratch)
    if (credentials := Path.home() / ".aws").is_dir():
        (scratch / ".aws").symlink_to(credentials)  # The driver may have to reach S3.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    # The driver starts in another folder, and a checkout may not be installed.
    import_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(package_parent := Path(__file__).parents[3]) not in site.getsitepackages():
        import_paths.insert(0, str(package_parent))
    return {
        **inherited,
        **_PRIVACY,
        **compat.PRIVATE_NODE_SETTINGS,
        **runtime.RAY_SETTINGS,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        "HOME": str(scratch),
        runtime.SCRATCH_VARIABLE: str(scratch),
        runtime.USER_HOME_VARIABLE: str(Path.home()),
        CACHE_VARIABLE: str(cache_root()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, import_paths))),
    }


def _keep_logs(scratch: Path, logs: Location) -> None:
    """Replace the run's logs with this attempt's. Losing logs must not fail a run."""
    with suppress(OSError, WriteError):
        for stale in logs.glob("ray/*"):
            stale.unlink()
        logs.mkdir(exist_ok=True)
        write_copy(scratch / "job.log", logs / "job.log", durable=False)
        for log in compat.logs_in(scratch).rglob("*"):
            if log.is_file() and log.stat().st_size:
                write_copy(log, logs / "ray" / log.name, durable=False)


def end_session(leader: int) -> None:
    """Kill the other processes of a POSIX session. The run folder has all that matters by then."""
    deadline = time.monotonic() + _KILL_SECONDS
    # It looks again and again, as the raylet may be starting a worker at this moment.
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


def _exit_with_parent(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _main() -> None:
    collect_garbage_rarely()
    connection, scratch = Connection(int(sys.argv[1])), runtime.scratch_folder()
    os.set_inheritable(connection.fileno(), False)  # Or a daemon would hide this process's death.
    os.register_at_fork(after_in_child=connection.close)  # So would the fork server.
    threading.Thread(target=_exit_with_parent, args=[scratch], daemon=True).start()
    import_ray_libraries()
    answer: tuple[Any, str | None]
    while True:
        try:
            function, arguments = connection.recv()
            answer = function(*arguments), None
        except EOFError:
            return _exit_with_parent(scratch)
        except Exception as error:
            answer = None, explain(error)
            traceback.print_exc()
        sys.stdout.flush()
        connection.send(answer)


if __name__ == "__main__":
    _main()
