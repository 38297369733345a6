"""Declares the arguments and options that several commands have."""

from typing import Annotated, Any

import typer

from orchestrator.errors import InputError
from orchestrator.spec.loading import parse_override

# These are strings, because a `Path` would fold the slashes of s3://.
SpecFile = Annotated[str, typer.Argument(metavar="SPEC", help="A YAML file.")]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, local or on S3.")]
RunPaths = Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs' folders.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change one value of the spec; repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
_TRUST_HELP = "Allow the Python code of someone else's run, now and later."
TrustCode = Annotated[bool, typer.Option("--trust-code", help=_TRUST_HELP)]
OutFile = Annotated[str | None, typer.Option(metavar="FILE", help="Default: in the run's folder.")]
Address = Annotated[
    str | None,
    typer.Option(
        envvar="ORCHESTRATOR_ADDRESS",
        metavar="URL",
        help="A cluster's dashboard; auto is http://127.0.0.1:8265.",
    ),
]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    """Parses the values of --set into the `overrides` that the API takes."""
    values: dict[str, Any] = {}
    for path, value in map(parse_override, settings or ()):
        values.pop(path, None)  # A path given twice takes effect where it was given last.
        values[path] = value
    return values


def require_address(address: str | None) -> str:
    """Returns the value of --address, for a command that cannot do without one."""
    if not address:
        raise InputError("this is for a cluster; name its dashboard with --address")
    return address
