"""Declares the arguments and options that several commands have."""

from typing import Annotated, Any

from typer import Argument, Option

from orchestrator.spec.loading import parse_override

# Paths are taken as strings, because a `Path` would turn s3:// into s3:/.
RunPath = Annotated[str, Argument(metavar="RUN", help="A run's folder, local or on S3.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="PATH=VALUE",
        help="Change one value of the spec, as in train.epochs=3. It can be given several times.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
TrustCode = Annotated[
    bool,
    Option(
        "--trust-code",
        help="Allow the Python code in someone else's run to be executed. This is remembered.",
    ),
]
Address = Annotated[
    str | None,
    Option(
        envvar="ORCHESTRATOR_ADDRESS",
        metavar="URL",
        help="The cluster to use. For Ray, give the dashboard's URL, or auto for "
        "http://127.0.0.1:8265. For Slurm, give the word slurm and any options for sbatch, as in "
        '"slurm --partition=gpu --time=4:00:00".',
    ),
]


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    """Parses the values of --set into the `overrides` that the API takes."""
    values: dict[str, Any] = {}
    for path, value in map(parse_override, settings or ()):
        values.pop(path, None)  # A path given twice takes effect where it was given last.
        values[path] = value
    return values
