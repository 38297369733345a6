"""Trains a run on a Ray of its own: loopback only, behind a token, silent, and gone afterwards.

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
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

from orchestrator.data.cache_folder import CACHE_VARIABLE, cache_root
from orchestrator.errors import RunError, WriteError, explain
from orchestrator.launchers.ray import compat, runtime
from orchestrator.runs.folder import RunFolder
from orchestrator.startup import collect_garbage_rarely
from orchestrator.storage.files import write_copy
from orchestrator.storage.locations import locate
from orchestrator.training.user_callbacks import NO_CALLBACKS, CallbackList

_FAILURE_FILE = "failure.txt"
_KILL_SECONDS = 10
# Only small messages pass through Ray; the images are memory-mapped from the cache.
_OBJECT_STORE_BYTES = 100 * 2**20
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVACY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",  # Pretrained weights have been fetched by now.
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


def run_on_private_ray(folder: RunFolder, callbacks: CallbackList = NO_CALLBACKS) -> None:
    """Start the driver, wait for it, and leave none of its processes behind."""
    # TMPDIR is not used, as there the paths of Ray's sockets can pass the system's limit.
    with tempfile.TemporaryDirectory(prefix="orchestrator-", dir="/tmp") as name:
        scratch = Path(name)
        if callbacks:
            callbacks.save(scratch / runtime.CALLBACKS_FILE)
        run = folder.path.resolve() if isinstance(folder.path, Path) else folder.path
        command = [sys.executable, "-m", __name__, str(run)]
        with (scratch / "job.log").open("wb") as log:
            driver = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,  # It closes when we die, however we die.
                stdout=log,
                stderr=log,
                cwd=scratch,
                env=private_environment(scratch),
                start_new_session=True,
            )
        with driver:
            try:
                driver.wait()
            finally:
                end_session(driver.pid)
                _keep_logs(scratch, folder)
        if (scratch / _FAILURE_FILE).exists():
            raise RunError((scratch / _FAILURE_FILE).read_text(encoding="utf-8"))
    if driver.returncode:
        raise RunError(f"Ray's driver died with status {driver.returncode}; see {folder.logs}")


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


def _keep_logs(scratch: Path, folder: RunFolder) -> None:
    """Replace the run's logs with this attempt's. Losing logs must not fail a run."""
    with suppress(OSError, WriteError):
        for stale in folder.logs.glob("ray/*"):
            stale.unlink()
        folder.logs.mkdir(exist_ok=True)
        write_copy(scratch / "job.log", folder.logs / "job.log", durable=False)
        for log in compat.logs_in(scratch).rglob("*"):
            if log.is_file() and log.stat().st_size:
                write_copy(log, folder.logs / "ray" / log.name, durable=False)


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


def _drive(folder: RunFolder, scratch: Path) -> None:
    import_module("ray")  # It precedes the thread, which imports some of the same packages.
    placement = folder.manifest().placement
    os.environ["OMP_NUM_THREADS"] = str(placement.threads)
    processes = placement.workers * placement.trial_workers
    # Loading code is most of the start, so it goes on while Ray comes up.
    threading.Thread(target=import_module, args=["pandas"], daemon=True).start()
    compat.start_lean_node(
        scratch,
        cores=processes * placement.threads,
        gpus=processes if placement.device == "cuda" else 0,
        store_bytes=_OBJECT_STORE_BYTES,
    )
    runtime.run_on_ray(folder)


def _exit_with_parent(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _main() -> None:
    collect_garbage_rarely()
    run, scratch = locate(sys.argv[1]), runtime.scratch_folder()
    threading.Thread(target=_exit_with_parent, args=[scratch], daemon=True).start()
    status = 0
    try:
        _drive(RunFolder.open(run), scratch)
    except Exception as error:
        status = 1
        (scratch / _FAILURE_FILE).write_text(explain(error), encoding="utf-8")
        traceback.print_exc()
    # Ray's orderly shutdown takes seconds, and the parent ends the whole session anyway.
    end_session(os.getpid())
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    _main()
