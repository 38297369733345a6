"""The commands, in the order of the help."""

import typer

from orchestrator.cli import housekeeping, results, training

app = typer.Typer(
    help="Train and tune image classifiers from a short YAML spec.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    *(training.init, training.check, training.submit, training.resume),
    *(results.list_runs, results.show, results.compare, results.report),
    *(results.evaluate, results.predict, results.export),
    *(training.attach, training.stop, results.fetch),
    *(housekeeping.examples, housekeeping.cache, housekeeping.schema),
):
    app.command(command.__name__.removesuffix("_runs"))(command)
