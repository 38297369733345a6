"""Assembles the Typer application, and defines the commands that concern no run."""

import sys
from typing import Annotated, Literal

from typer import Argument, Exit, Typer

from orchestrator import api
from orchestrator.cli import results, serving, threshold, training
from orchestrator.cli.main import FAILED
from orchestrator.cli.options import AsJson
from orchestrator.reporting.console import megabytes, plain_table, print_json, print_text, stdout
from orchestrator.reporting.doctor import show_verdict


def cache(action: Annotated[Literal["list", "clear"], Argument()] = "list") -> None:
    """List the decoded datasets, features and models in the cache, or clear them."""
    entries = api.list_cache()
    size = sum(each.size for each in entries)
    if action == "clear":
        api.clear_cache()
        stdout().say(f"Freed {megabytes(size - sum(each.size for each in api.list_cache()))}.")
    elif entries:
        rows = (
            (each.source, f"{each.images:,}" if each.images else "", megabytes(each.size))
            for each in entries
        )
        print_text(plain_table(("Data", ">Images", ">Size"), rows))
        stdout().line()
        stdout().say(f"{megabytes(size)} in {entries[0].path.parent}")
    else:
        stdout().say("The cache is empty.")


def doctor(as_json: AsJson = False) -> None:
    """Check this machine's devices, drivers and Ray with a few short training runs."""
    checkup = api.doctor(progress=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(checkup.model_dump())
    else:
        show_verdict(stdout(), checkup)
    if not checkup.ok:
        raise Exit(FAILED)


def examples(name: Annotated[str | None, Argument(help="The example to print.")] = None) -> None:
    """List the example specs, or print one."""
    if name:
        print_text(api.example(name))
    else:
        names = api.list_examples()
        rows = ((each, api.example(each).splitlines()[0].lstrip("# ")) for each in names)
        print_text(plain_table(("Name", "About"), rows))


def schema() -> None:
    """Print the JSON Schema with which editors can check and complete a spec."""
    print_json(api.schema())


app = Typer(
    help="Train and tune image models from a short YAML spec.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
# The help lists the commands in this order.
for command in (
    *(training.init, training.check, training.submit, training.resume),
    *(results.list_runs, results.show, results.compare, results.report),
    *(results.evaluate, results.audit, threshold.threshold),
    *(results.predict, results.export, serving.serve),
    *(training.attach, training.stop, results.fetch),
    *(doctor, examples, cache, schema),
):
    app.command(command.__name__.removesuffix("_runs"))(command)
