"""Listens on a port, and runs the application there until the process is interrupted."""

import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.errors import InputError

_SECONDS_TO_FINISH_REQUESTS = 10


def listen(host: str, port: int) -> socket.socket:
    """Take the port before the model is loaded, so that a taken one is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise InputError(f"cannot listen on {host}, port {port}: {reason}") from None


@keep_freed_memory()
def run_server(app: FastAPI, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM, and then answer the requests that are under way."""
    host, port, *_ = listener.getsockname()
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # Or a header could claim that a request is from this machine.
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH_REQUESTS,
    )
    on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}")
    uvicorn.Server(config).run([listener])
