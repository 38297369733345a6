"""The arguments, and the ways of printing, that several commands have."""

import json
import os
import sys
from typing import Annotated, Any

import typer

from orchestrator.errors import InputError, printable
from orchestrator.reporting.console import TextConsole
from orchestrator.spec.loading import parse_override

# Text and not paths, which would fold the slashes of s3://.
SpecFile = Annotated[str, typer.Argument(metavar="SPEC", help="A YAML file.")]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, local or on S3.")]
RunPaths = Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs' folders.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change one value of the spec; repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code", help="Allow the Python code of someone else's run, now and later."
    ),
]
Address = Annotated[
    str | None,
    typer.Option(
        envvar="ORCHESTRATOR_ADDRESS",
        metavar="URL",
        help="A cluster's dashboard; auto is http://127.0.0.1:8265.",
    ),
]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for path, value in map(parse_override, settings or ()):
        values.pop(path, None)  # A path given twice takes effect where it was given last.
        values[path] = value
    return values


def required(address: str | None) -> str:
    if not address:
        raise InputError("this is for a cluster; name its dashboard with --address")
    return address


def console() -> TextConsole:
    return TextConsole(sys.stdout)


def print_json(value: Any) -> None:
    print_text(json.dumps(value, indent=1, default=str))


def print_text(text: str) -> None:
    try:
        print(printable(text).removesuffix("\n"), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
