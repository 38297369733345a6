"""Defines the command that serves a model. Its docstring is the help."""

import sys
from contextlib import suppress
from typing import Annotated

from typer import Option

from orchestrator import api
from orchestrator.api.serving import DEFAULT_HOST, DEFAULT_PORT, MAX_MEGABYTES, MAX_REQUESTS
from orchestrator.cli.options import RunPath, TrustCode
from orchestrator.cli.results import load_for_use


def serve(
    run: RunPath,
    host: Annotated[
        str,
        Option(
            help="The address to listen on. If other machines can reach it, set a token in "
            "ORCHESTRATOR_TOKEN."
        ),
    ] = DEFAULT_HOST,
    port: Annotated[
        int, Option(min=0, max=65535, help="The port to listen on. With 0, a free one is chosen.")
    ] = DEFAULT_PORT,
    max_megabytes: Annotated[
        int, Option(min=1, help="Refuse any picture that is larger than this.")
    ] = MAX_MEGABYTES,
    max_requests: Annotated[
        int, Option(min=1, help="Refuse further requests while this many are under way.")
    ] = MAX_REQUESTS,
    onnx: Annotated[
        bool, Option(help="On a CPU, run the model with ONNX Runtime, and not PyTorch.")
    ] = True,
    trust_code: TrustCode = False,
) -> None:
    """Serve a run's model over HTTP, with a page on which to try it."""
    found = load_for_use(run, trust_code)
    with suppress(KeyboardInterrupt):  # That is how a server is meant to end.
        api.serve(
            found,
            host=host,
            port=port,
            max_megabytes=max_megabytes,
            max_requests=max_requests,
            onnx=onnx,
            progress=sys.stdout,
        )
