"""Forks the workers of a private Ray from one process that has imported their libraries.

A new Python process needs seconds to import Ray and PyTorch, and a fork needs milliseconds. Ray
starts `fork_client.py` in place of each worker, and that asks this server for a fork.
"""

import gc
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from orchestrator.launchers.ray.fork_client import SOCKET_VARIABLE

RunWorker = Callable[[list[str]], None]
"""Turns this process into a worker, given the client's arguments."""
_SECONDS_BETWEEN_CHECKS = 1


def start_fork_server(address: Path, preload: Callable[[], None], run_worker: RunWorker) -> None:
    """Fork the server off this process, which must not have started Ray or CUDA.

    It returns at once, and clients wait while the server calls `preload`. Whoever can reach
    `address` can start a worker, so its folder must be private.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)
        parent = os.getpid()
        if os.fork() == 0:
            with _exiting_afterwards():
                gc.disable()
                preload()
                gc.freeze()  # Or a collection in a worker would copy every page with an object.
                gc.enable()
                _serve(listener, parent, run_worker)
    os.environ[SOCKET_VARIABLE] = str(address)


def _serve(listener: socket.socket, parent: int, run_worker: RunWorker) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Ray would take a zombie for a live worker.
    listener.settimeout(_SECONDS_BETWEEN_CHECKS)
    while os.getppid() == parent:
        with suppress(TimeoutError), listener.accept()[0] as client:
            if os.fork() == 0:
                with _exiting_afterwards():
                    listener.close()
                    _become_worker(client, run_worker)


def _become_worker(client: socket.socket, run_worker: RunWorker) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # When a worker ends, Ray kills its process group.
    np.random.seed()  # Or every worker would draw the same numbers.
    with client.makefile() as request:
        arguments, environment = json.loads(request.readline())
    client.sendall(b"+")
    os.environ.update(environment)
    run_worker(arguments)


@contextmanager
def _exiting_afterwards() -> Iterator[None]:
    """End a forked process with the block, so that it does not go on with its parent's work."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    sys.exit()
