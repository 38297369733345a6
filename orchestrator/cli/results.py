"""Defines the commands that look at runs and use their models. Their docstrings are the help."""

import sys
from typing import Annotated, Literal

import typer

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.options import (
    Address,
    AsJson,
    OutFile,
    RunPath,
    RunPaths,
    Settings,
    TrustCode,
)
from orchestrator.errors import InputError, UnreadableError
from orchestrator.launchers.ray.job_messages import STORAGE_VARIABLE
from orchestrator.reporting import predictions
from orchestrator.reporting.console import (
    TextConsole,
    counted,
    plain_table,
    print_json,
    print_text,
    stdout,
)
from orchestrator.reporting.scores import describe_scores, show_classes
from orchestrator.reporting.summary import describe_best_epoch, show_run
from orchestrator.reporting.tables import runs_table, show_comparison
from orchestrator.runs.answers import Evaluation, Prediction
from orchestrator.runs.folder import DEFAULT_PARENT, RunFolder
from orchestrator.storage.locations import is_url


def list_runs(
    folder: Annotated[
        str | None, typer.Argument(help="The folder that holds the runs. Default: runs/.")
    ] = None,
    storage: Annotated[str | None, typer.Option(envvar=STORAGE_VARIABLE, hidden=True)] = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """List runs, or a cluster's jobs, oldest first."""
    if address and not folder:
        _list_jobs(address, as_json)
        return
    runs, problems = api.list_runs(parent := folder or storage or DEFAULT_PARENT)
    if as_json:
        print_json([{"path": run.path, **run.result.model_dump(mode="json")} for run in runs])
    elif runs:
        print_text(runs_table((run.path, run.result) for run in runs))
    else:
        stdout().say(f"There are no runs in {parent}.")
    for problem in problems:
        TextConsole(sys.stderr).say(("Skipped: ", "yellow"), problem)


def show(run: RunPath, as_json: AsJson = False) -> None:
    """Show a run's network, curves, classes, trials and scores."""
    found = api.load_run(run)
    if as_json:
        print_json(found.result.model_dump(mode="json"))
    else:
        show_run(stdout(), RunFolder(found.path), found.result)


def compare(runs: RunPaths, as_json: AsJson = False) -> None:
    """Rank runs by their train.metric, and show what differs between their specs."""
    comparison = api.compare(runs)
    if as_json:
        print_json(comparison.model_dump(mode="json"))
    else:
        show_comparison(stdout(), comparison)


def report(
    runs: RunPaths,
    out: OutFile = None,
    trust_code: TrustCode = False,
) -> None:
    """Write one HTML file about a run, or a comparison of several."""
    stdout().say("Wrote ", (str(api.report(runs, out, trust_code=trust_code)), "bold"))


def fetch(
    run: Annotated[
        str, typer.Argument(help="A run on S3 or, with --address, a job.", metavar="RUN")
    ],
    address: Address = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="Default: in runs/.")] = None,
) -> None:
    """Copy a run to this machine."""
    is_job = address and not is_url(run) and "/" not in run
    copy = api.Job(run, str(address)).fetch(out) if is_job else api.load_run(run).copy(out)
    stdout().say("The run is in ", (str(copy.path), "bold"))


def evaluate(
    run: RunPath,
    data: Annotated[
        str | None, typer.Argument(help="Labelled images. Default: the run's test set.")
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Score a run's model."""
    found = _load_for_use(run, trust_code)
    scores = found.evaluate(data, overrides=options.overrides(settings))
    if as_json:
        print_json(scores.model_dump(mode="json"))
        return
    show_classes(console := stdout(), scores, found.result.classes, "test")
    console.say("Accuracy  ", *describe_scores(scores, found.result.metric))
    if not isinstance(scores, Evaluation):
        return
    if scores.left_out:
        left_out = counted(scores.left_out, "image")
        console.say(f"Left out  {left_out} that the run trained or validated on")
    if scores.unfamiliar:
        console.note(predictions.describe_unfamiliar(scores.unfamiliar, scores.count))
    for note in scores.notes:
        console.note(note)


def predict(
    run: RunPath,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Pictures, folders, CSV or npz.")
    ],
    top: Annotated[int, typer.Option(min=1, help="How many classes to give for each image.")] = 1,
    settings: Settings = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Label images with a run's model."""
    if as_csv and as_json:
        raise InputError("choose one of --csv and --json")

    def print_predictions(found: list[Prediction]) -> None:
        if as_json:
            print_json(predictions.as_data(found))
        elif found:
            print_text(predictions.as_csv(found) if as_csv else predictions.as_table(found))
        if unfamiliar := sum(each.unfamiliar for each in found):
            TextConsole(sys.stderr).note(predictions.describe_unfamiliar(unfamiliar, len(found)))

    loaded = _load_for_use(run, trust_code)
    try:
        print_predictions(loaded.predict(paths, top=top, overrides=options.overrides(settings)))
    except UnreadableError as error:
        print_predictions(error.predictions)
        raise


def export(
    run: RunPath,
    out: OutFile = None,
    format: Annotated[
        Literal["onnx", "pt2"] | None, typer.Option(help="pt2 is torch.export's.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Write the model as ONNX or for torch.export, and check that file against the run."""
    file = _load_for_use(run, trust_code).export(out, format=format)
    stdout().say("Wrote ", (str(file), "bold"), ". Loaded back, it answers as the run does.")


def _load_for_use(path: str, trust_code: bool) -> api.Run:
    """Opens a run whose model is about to be used, and says so if that model is not final."""
    run = api.load_run(path, trust_code=trust_code)
    if run.result.status != "finished" and run.result.best_epoch:
        TextConsole(sys.stderr).note(
            f"{run.path} has not finished ({run.result.status}). Its best model so far is from "
            f"{describe_best_epoch(run.result)}."
        )
    return run


def _list_jobs(address: str, as_json: bool) -> None:
    jobs = api.list_jobs(address)
    if as_json:
        print_json(list(map(vars, jobs)))
    else:
        rows = ((job.name, job.status, f"{job.started:%Y-%m-%d %H:%M}") for job in jobs)
        print_text(plain_table(("Job", "Status", "Started"), rows))
