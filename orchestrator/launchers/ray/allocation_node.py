"""Starts a private Ray across machines that a scheduler has lent us, and may lend to others too.

It is like the Ray of `private.py`, except that several nodes cannot stay on loopback. Each is told
its address, so that Ray never looks for a route to the internet to find one. Every port is one that
the system picks, and a node ends only its own processes, which `ray stop` would not.
Ray is imported late, because it reads its settings from the environment at that moment.
"""

import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import RunError
from orchestrator.launchers.ray import compat
from orchestrator.launchers.ray.private import end_session, private_environment
from orchestrator.launchers.ray.runtime import USER_HOME_VARIABLE, restore_user_home, scratch_folder
from orchestrator.limits import usable_cores

# It holds a model that labels pictures, and otherwise only small messages. Ray spills the rest.
_OBJECT_STORE_BYTES = 200 * 2**20
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@contextmanager
def running_head(address: str | None, logs: Path) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Start the head on this address or on loopback, and connect this process to it.

    It yields the command that joins another machine, and that command's environment. The token is
    only in the latter, as anyone can read a command line. Each node copies its logs into `logs`
    at the end. The head's daemons are left for the caller's parent to end.
    """
    environment = _environment(is_loopback=address is None)
    # The driver still needs these as they were, as it may download weights for the workers.
    own = {name: os.environ[name] for name in ["HF_HUB_OFFLINE"] if name in os.environ}
    os.environ.clear()
    os.environ.update(environment)
    on_termination = signal.getsignal(signal.SIGTERM)
    import ray

    head = _start_node(head=True, node_ip_address=address)
    ray.init(
        address=head.gcs_address,
        log_to_driver=False,
        runtime_env={"env_vars": {"HOME": environment[USER_HOME_VARIABLE]}},
        _node_ip_address=head.node_ip_address,
        _temp_dir=str(scratch_folder()),
    )
    signal.signal(signal.SIGTERM, on_termination)  # Ray has set its own handler.
    restore_user_home()
    del os.environ["HF_HUB_OFFLINE"]
    os.environ.update(own)
    try:
        yield [sys.executable, "-m", __name__, head.gcs_address, str(logs)], environment
    finally:
        ray.shutdown()
        _keep_logs(logs)


def live_nodes() -> int:
    """Count the nodes of the Ray that this process is connected to."""
    import ray

    return sum(node["Alive"] for node in ray.nodes())


def _environment(*, is_loopback: bool) -> dict[str, str]:
    environment = private_environment(scratch_folder())
    # Ray would go by the whole machine's memory, and kill our workers for what other jobs use.
    environment["RAY_memory_monitor_refresh_ms"] = "0"
    if not is_loopback:
        for name in _INTERFACE_VARIABLES:
            del environment[name]
            if name in os.environ:
                environment[name] = os.environ[name]
    return environment


def _start_node(*, head: bool, **addresses: str | None) -> Any:
    """Start a node without the dashboard, whose process would also report usage statistics.

    `ray start` cannot leave that process out, so this uses the private class behind it.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class LeanNode(Node):
        def start_api_server(self, *_: Any, **__: Any) -> None:
            """Do nothing."""

    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
    os.environ["OMP_NUM_THREADS"] = str(cores := usable_cores())
    gpus = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    parameters = RayParams(
        num_cpus=cores,
        num_gpus=len(gpus),
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=str(scratch_folder()),
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        **addresses,  # type: ignore[arg-type]
    )
    return LeanNode(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)


def _keep_logs(folder: Path) -> None:
    """Replace this node's earlier logs, in one file for the sake of quotas on home folders."""
    with suppress(OSError):
        archive = str(folder / socket.gethostname())
        shutil.make_archive(archive, "gztar", compat.logs_in(scratch_folder()))


def _join(head: str) -> None:
    """Be a node of the head's Ray until the standard input closes, or the raylet dies."""
    from ray._common import network_utils

    address = network_utils.node_ip_address_from_perspective(head)  # type: ignore[attr-defined]
    node = _start_node(head=False, gcs_address=head, node_ip_address=address)
    while not select.select([sys.stdin], [], [], 1)[0]:
        if not node.remaining_processes_alive():
            raise RunError(f"Ray died on {address}, perhaps for lack of memory")


def _main() -> None:
    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit()

    signal.signal(signal.SIGTERM, leave)
    # A session of its own tells Ray's processes from all others. A group's leader cannot start one.
    if os.getsid(0) != os.getpid():
        os.setpgid(0, os.getpgid(os.getppid()))
        os.setsid()
    # The folder has the head's path, under which Ray Train and Tune write on every node.
    (scratch := scratch_folder()).mkdir(mode=0o700, exist_ok=True)
    if scratch.lstat().st_uid != os.getuid():
        sys.exit(f"{scratch} belongs to another user")
    compat.disable_cloud_probe(scratch)
    try:
        _join(sys.argv[1])
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_session(os.getpid())
        _keep_logs(Path(sys.argv[2]))
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main()
