"""The commands that concern no run."""

from typing import Annotated, Literal

import typer

from orchestrator import api
from orchestrator.cli.shared import console, print_json, print_text
from orchestrator.reporting.console import long_table, megabytes


def cache(action: Annotated[Literal["list", "clear"], typer.Argument()] = "list") -> None:
    """List the decoded datasets on this machine, or clear them."""
    entries = api.list_cache()
    size = sum(each.size for each in entries)
    if action == "clear":
        api.clear_cache()
        console().say(f"Freed {megabytes(size - sum(each.size for each in api.list_cache()))}.")
    elif entries:
        rows = ((each.source, f"{each.images:,}", megabytes(each.size)) for each in entries)
        print_text(long_table(("Data", ">Images", ">Size"), rows))
        console().line()
        console().say(f"{megabytes(size)} in {entries[0].path.parent}")
    else:
        console().say("The cache is empty.")


def examples(name: Annotated[str | None, typer.Argument(help="Print this one.")] = None) -> None:
    """List the example specs, or print one."""
    if name:
        print_text(api.example(name))
    else:
        rows = (
            (each, api.example(each).splitlines()[0].lstrip("# ")) for each in api.list_examples()
        )
        print_text(long_table(("Name", "About"), rows))


def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    print_json(api.schema())
