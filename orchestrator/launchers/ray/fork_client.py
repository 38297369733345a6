"""The script that a private Ray starts for a worker. It has `fork_server.py` fork that worker.

It imports only the standard library, so that it starts at once.
"""

import json
import os
import socket
import sys
from contextlib import suppress

SOCKET_VARIABLE = "ORCHESTRATOR_FORK_SERVER"
SCRIPT_VARIABLE = "ORCHESTRATOR_WORKER_SCRIPT"
"""It names Ray's own script, which starts a worker as a new process."""


def _main() -> None:
    with socket.socket(socket.AF_UNIX) as server, suppress(ConnectionError):
        server.connect(os.environ[SOCKET_VARIABLE])
        server.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b"\n")
        if server.recv(1):
            server.recv(1)  # Ray watches this process too, so it lasts as long as the worker.
            return
    # The server has been killed, and without a worker the run would wait for ever.
    os.execv(sys.executable, [sys.executable, os.environ[SCRIPT_VARIABLE], *sys.argv[1:]])


if __name__ == "__main__":
    _main()
