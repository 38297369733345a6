"""Runs a job on a Ray of its own: loopback only, behind a token, silent, and gone afterwards.

Ray lives in a child process, as its privacy rests on an environment that must be set before it is
imported. That also keeps its logs, signal handlers and daemons out of the caller's program.
"""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from orchestrator.data.cache import CACHE_VARIABLE, cache_root
from orchestrator.errors import RunError, WriteError
from orchestrator.launchers.ray.compat import PRIVATE_NODE_SETTINGS, furnish_home, logs_in
from orchestrator.launchers.ray.session import (
    FAILURE_FILE,
    RAY_SETTINGS,
    SCRATCH_VARIABLE,
    USER_HOME_VARIABLE,
    end_session,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.files import write_copy

_DRIVER = "orchestrator.launchers.ray.private_driver"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVACY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",  # Pretrained weights have been fetched by now.
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


def run_on_private_ray(folder: RunFolder) -> None:
    # Not under TMPDIR, where the paths of Ray's sockets can pass the system's limit.
    with tempfile.TemporaryDirectory(prefix="orchestrator-", dir="/tmp") as name:
        scratch = Path(name)
        run = folder.path.resolve() if isinstance(folder.path, Path) else folder.path
        command = [sys.executable, "-m", _DRIVER, str(run)]
        with (scratch / "job.log").open("wb") as log:
            job = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,  # It closes when we die, however we die.
                stdout=log,
                stderr=log,
                cwd=scratch,
                env=_environment(scratch),
                start_new_session=True,
            )
        with job:
            try:
                job.wait()
            finally:
                end_session(job.pid)
                _keep_logs(scratch, folder)
        if (scratch / FAILURE_FILE).exists():
            raise RunError((scratch / FAILURE_FILE).read_text(encoding="utf-8"))
    if job.returncode:
        raise RunError(f"Ray's driver died with status {job.returncode}; see {folder.logs}")


def _environment(scratch: Path) -> dict[str, str]:
    furnish_home(scratch)
    if (credentials := Path.home() / ".aws").is_dir():
        (scratch / ".aws").symlink_to(credentials)  # The driver may have to reach S3.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    # The job starts in another folder, and a checkout may not be installed.
    import_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(package_parent := Path(__file__).parents[3]) not in site.getsitepackages():
        import_paths.insert(0, str(package_parent))
    return {
        **inherited,
        **_PRIVACY,
        **PRIVATE_NODE_SETTINGS,
        **RAY_SETTINGS,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        "HOME": str(scratch),
        SCRATCH_VARIABLE: str(scratch),
        USER_HOME_VARIABLE: str(Path.home()),
        CACHE_VARIABLE: str(cache_root()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, import_paths))),
    }


def _keep_logs(scratch: Path, folder: RunFolder) -> None:
    """Those of the last attempt. Losing logs must not fail a run."""
    with suppress(OSError, WriteError):
        for stale in folder.logs.glob("ray/*"):
            stale.unlink()
        folder.logs.mkdir(exist_ok=True)
        write_copy(scratch / "job.log", folder.logs / "job.log", durable=False)
        for log in logs_in(scratch).rglob("*"):
            if log.is_file() and log.stat().st_size:
                write_copy(log, folder.logs / "ray" / log.name, durable=False)
