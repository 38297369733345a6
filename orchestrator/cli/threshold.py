"""Defines the command that sets a finished run's operating point. Its docstring is the help."""

from typing import Annotated

from typer import Argument, Option

from orchestrator import api
from orchestrator.cli.options import AsJson, RunPath, TrustCode
from orchestrator.errors import InputError
from orchestrator.reporting.console import print_json, stdout
from orchestrator.reporting.scores import show_splits


def threshold(
    run: RunPath,
    label: Annotated[str | None, Argument(help="The class or tag whose threshold is set.")] = None,
    recall: Annotated[
        str | None,
        Option(metavar="95%", help="The fraction of this label's images that the model must find."),
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="95%", help="The fraction of this label's predictions that must be right."),
    ] = None,
    reset: Annotated[
        bool, Option("--reset", help="Remove the threshold that was set earlier.")
    ] = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Set the threshold of one class or tag to reach a recall or a precision, without training."""
    if reset == (label is not None):
        raise InputError("name a class or tag with --recall or --precision, or else give --reset")
    changed = api.set_threshold(
        run, label, recall=recall, precision=precision, trust_code=trust_code
    )
    if as_json:
        print_json(changed.result.model_dump(mode="json"))
        return
    console = stdout()
    state = "has no operating point" if reset else "has its new threshold"
    console.say((str(changed.path), "bold"), f" {state}")
    show_splits(console, changed.result)
    for note in changed.result.notes:
        console.note(note)
