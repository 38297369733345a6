"""The commands and their arguments."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator import api
from orchestrator.cli.main import INTERRUPTED
from orchestrator.reporting.console import TextConsole, command
from orchestrator.reporting.plan import show_data, show_outline
from orchestrator.reporting.summary import show_closing, show_run
from orchestrator.reporting.tables import runs_table
from orchestrator.runs.folder import DEFAULT_PARENT, RunFolder
from orchestrator.spec.loading import parse_override
from orchestrator.spec.schema import json_schema

app = typer.Typer(
    help="Train and tune image classifiers from a short YAML spec.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML file.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change one value of the spec; repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@app.command()
def submit(
    spec: SpecFile,
    settings: Settings = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: new, in runs/.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train the spec's model, or run its search."""
    _follow(partial(api.submit, spec, overrides=_overrides(settings), out=out), as_json)


@app.command()
def check(spec: SpecFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """Show the layers, the data and any problem, without training."""
    outline = api.check(spec, overrides=_overrides(settings))
    if as_json:
        _print_json(outline.model_dump(mode="json"))
        return
    console = TextConsole(sys.stdout)
    show_outline(console, outline)
    show_data(console, outline.data)
    options = (word for setting in settings or () for word in ("--set", setting))
    console.say(
        ("The spec is valid.", "green"), " Run it with: ", command("submit", spec, *options)
    )


@app.command()
def resume(
    run: RunPath,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Train until the run has this many epochs in all.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="Search until the run has this many trials in all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Carry on an interrupted run, or give a finished one more epochs or trials."""
    _follow(partial(api.resume, run, epochs=epochs, trials=trials), as_json)


@app.command()
def show(run: RunPath, as_json: AsJson = False) -> None:
    """Show a run's network, epochs, trials and scores."""
    result = api.load_run(run).result
    if as_json:
        _print_json(result.model_dump(mode="json"))
    else:
        show_run(TextConsole(sys.stdout), RunFolder(run), result)


@app.command("list")
def list_runs(
    folder: Annotated[
        Path, typer.Argument(help="The folder that holds the runs.")
    ] = DEFAULT_PARENT,
    as_json: AsJson = False,
) -> None:
    """List runs, oldest first."""
    runs, problems = api.list_runs(folder)
    if as_json:
        _print_json([{"path": str(run.path), **run.result.model_dump(mode="json")} for run in runs])
    elif runs:
        TextConsole(sys.stdout).print(runs_table((run.path, run.result) for run in runs))
    else:
        TextConsole(sys.stdout).say(f"There are no runs in {folder}.")
    for problem in problems:
        TextConsole(sys.stderr).say(("Skipped: ", "yellow"), problem)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    _print_json(json_schema())


def _overrides(settings: list[str] | None) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for path, value in map(parse_override, settings or ()):
        overrides.pop(path, None)  # A path given twice takes effect where it was given last.
        overrides[path] = value
    return overrides


def _follow(start: Callable[..., api.Run], as_json: bool) -> None:
    stream = sys.stderr if as_json else sys.stdout

    def close(run: api.Run) -> None:
        show_closing(TextConsole(stream), RunFolder(run.path), run.result)
        if as_json:
            _print_json(run.result.model_dump(mode="json"))

    try:
        close(start(progress=stream))
    except api.RunFailedError as failure:
        close(failure.run)
        raise
    except api.RunInterrupted as interruption:
        close(interruption.run)
        raise typer.Exit(INTERRUPTED) from None
    except KeyboardInterrupt:
        TextConsole(sys.stderr).say("interrupted before training began")
        raise typer.Exit(INTERRUPTED) from None


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))
