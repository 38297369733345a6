"""Serves a run's model over HTTP. The web framework is an extra, so it is imported late."""

import logging
import os
from functools import partial
from typing import TYPE_CHECKING, TextIO

from orchestrator.api.runs import PathOrUrl, Run, load_run, open_folder
from orchestrator.errors import require_extra

if TYPE_CHECKING:
    from fastapi import FastAPI

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
MAX_MEGABYTES, MAX_REQUESTS = 32, 256


def create_app(
    run: PathOrUrl | Run,
    *,
    token: str | None = None,
    max_megabytes: int = MAX_MEGABYTES,
    max_requests: int = MAX_REQUESTS,
    onnx: bool = True,
    trust_code: bool = False,
) -> "FastAPI":
    """Returns the FastAPI application that `serve` runs, to mount in your own or to test.

    The arguments are those of `serve`. Without a token, it answers only requests from this
    machine.
    """
    require_extra("fastapi", "serve", "serving a model")
    from orchestrator.inference.runtimes import can_use_gpu, cpu_predictor, pytorch_predictor
    from orchestrator.serving.app import make_app
    from orchestrator.serving.uploads import Limits

    folder, limits = open_folder(run, trust_code), Limits(max_megabytes, max_requests)
    if can_use_gpu(folder) or not onnx:
        return make_app(pytorch_predictor(folder), _token(token), limits)
    warn = partial(logging.getLogger(__name__).warning, "PyTorch runs the model, more slowly: %s")
    return make_app(cpu_predictor(folder, on_fallback=warn), _token(token), limits)


def serve(
    run: PathOrUrl | Run,
    *,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    token: str | None = None,
    max_megabytes: int = MAX_MEGABYTES,
    max_requests: int = MAX_REQUESTS,
    onnx: bool = True,
    progress: TextIO | None = None,
    trust_code: bool = False,
) -> None:
    """Answers `POST /predict` with a run's model, until the process is interrupted.

    Args:
        run: The run or its folder.
        host: The address to listen on. If other machines can reach it, a token is needed.
        port: The port to listen on. With 0, the system chooses a free one.
        token: What requests must send as a bearer token. The default is ORCHESTRATOR_TOKEN.
        max_megabytes: Any picture that is larger than this is refused.
        max_requests: While this many requests are under way, further ones are refused.
        onnx: On a CPU, run the model with ONNX Runtime instead of PyTorch.
        progress: A stream on which to say where the server listens.
        trust_code: See `load_run`.
    """
    for module in ("fastapi", "uvicorn"):
        require_extra(module, "serve", "serving a model")
    from orchestrator.reporting.live import line_printer
    from orchestrator.serving.access import require_safe_binding
    from orchestrator.serving.server import listen, run_server

    require_safe_binding(host, token := _token(token))
    found, say = load_run(run, trust_code=trust_code), line_printer(progress)
    with listen(host, port) as listener:
        app = create_app(
            found, token=token, max_megabytes=max_megabytes, max_requests=max_requests, onnx=onnx
        )
        run_server(
            app, listener, lambda url: say(f"Serving {found.path} at {url}; Ctrl-C stops it.")
        )


def _token(given: str | None) -> str | None:
    from orchestrator.serving.access import TOKEN_VARIABLE

    return given or os.environ.get(TOKEN_VARIABLE) or None
