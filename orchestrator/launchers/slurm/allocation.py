"""Starts Ray on the nodes that Slurm has given to a job."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import RunError
from orchestrator.launchers.ray import allocation_node

_JOINING_SECONDS, _LEAVING_SECONDS = 600, 15


def node_count() -> int:
    """Return how many nodes this job has."""
    return int(os.environ["SLURM_JOB_NUM_NODES"])


@contextmanager
def ray_on_all_nodes(logs: Path, on_lost: Callable[[str], None]) -> Iterator[None]:
    """Run a private Ray for the block, with this process as its driver and its head.

    If the other nodes go away, it calls `on_lost` with the reason, and interrupts the block.
    """
    if node_count() == 1:
        with allocation_node.running_head(None, logs):
            yield
        return
    with allocation_node.running_head(_own_address(), logs) as (command, environment):
        # The nodes leave when their input closes, which it also does if this process is killed.
        others = subprocess.Popen(
            [*_srun(node_count() - 1), *command],
            stdin=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        is_over = threading.Event()

        def watch() -> None:
            status = others.wait()
            if not is_over.is_set():
                on_lost(f"Ray ended on another of the job's nodes (srun's status is {status})")
                os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=watch, daemon=True).start()
        try:
            _wait_for_nodes()
            yield
        finally:
            is_over.set()
            assert others.stdin
            others.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                others.wait(_LEAVING_SECONDS)


def _srun(nodes: int) -> list[str]:
    """Return the command that runs one task, with all the job's resources, on each other node."""
    return [
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"),
        f"--exclude={os.environ['SLURMD_NODENAME']}",
        *("--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--kill-on-bad-exit=1"),
    ]


def _own_address() -> str:
    """Ask another node for this one's address, as a host's name often resolves to loopback."""
    script = "import os; print(os.environ['SLURM_LAUNCH_NODE_IPADDR'])"
    done = subprocess.run(
        [*_srun(1), sys.executable, "-c", script],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().partition("\n")[0]
        raise RunError(f"cannot start Python on the job's other nodes: {reason}")
    return done.stdout.split()[-1]


def _wait_for_nodes() -> None:
    # Loading Python's libraries from a busy shared file system can take minutes.
    deadline = time.monotonic() + _JOINING_SECONDS
    while (joined := allocation_node.live_nodes()) < node_count():
        if time.monotonic() > deadline:
            raise RunError(
                f"only {joined} of the job's {node_count()} nodes joined Ray in "
                f"{_JOINING_SECONDS // 60} minutes; they must reach each other on every TCP port"
            )
        time.sleep(0.2)
