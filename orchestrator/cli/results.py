"""Defines the commands that look at runs and use their models. Their docstrings are the help."""

import sys
from typing import Annotated, Any, Literal

from typer import Argument, Option

from orchestrator import api
from orchestrator.api.batch_prediction import (
    PredictionJob,
    find_prediction,
    local_run,
    start_prediction,
)
from orchestrator.cli.options import Address, AsJson, RunPath, Settings, TrustCode, parse_settings
from orchestrator.errors import InputError, UnreadableError
from orchestrator.launchers.jobs import STORAGE_VARIABLE
from orchestrator.reporting import predictions
from orchestrator.reporting.comparison import show_comparison
from orchestrator.reporting.console import (
    TextConsole,
    command,
    plain_table,
    print_json,
    print_text,
    stdout,
)
from orchestrator.reporting.per_image import show_audit
from orchestrator.reporting.scores import show_evaluation
from orchestrator.reporting.summary import describe_unfinished, show_run
from orchestrator.reporting.sweep import show_sweep
from orchestrator.reporting.tables import runs_table
from orchestrator.runs.folder import DEFAULT_PARENT, RunFolder
from orchestrator.runs.per_image import SplitChoice
from orchestrator.runs.predictions import AnyPrediction
from orchestrator.runs.sweep import SweepFolder
from orchestrator.storage.locations import is_url, locate

RunPaths = Annotated[list[str], Argument(metavar="RUN...", help="Runs' folders.")]
OutFile = Annotated[str | None, Option(metavar="FILE", help="Default: in the run's folder.")]


def list_runs(
    folder: Annotated[
        str | None, Argument(help="The folder that holds the runs. Default: runs/.")
    ] = None,
    storage: Annotated[str | None, Option(envvar=STORAGE_VARIABLE, hidden=True)] = None,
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
    """Show a run's network, curves, classes, trials and scores, or how a sweep stands."""
    found = _load_run_or_sweep(run)
    if as_json:
        print_json(found.result.model_dump(mode="json"))
    elif isinstance(found, api.Sweep):
        show_sweep(stdout(), SweepFolder(found.path), found.result)
    else:
        show_run(stdout(), RunFolder(found.path), found.result)


def compare(runs: RunPaths, as_json: AsJson = False) -> None:
    """Rank runs by their train.metric, and show what differs between their specs."""
    comparison = api.compare(runs)
    if as_json:
        print_json(comparison.model_dump(mode="json"))
    else:
        show_comparison(stdout(), comparison)


def report(runs: RunPaths, out: OutFile = None, trust_code: TrustCode = False) -> None:
    """Write one HTML file about a run, or a comparison of several."""
    stdout().say("Wrote ", (str(api.report(runs, out, trust_code=trust_code)), "bold"))


def fetch(
    run: Annotated[str, Argument(help="A run on S3 or, with --address, a job.", metavar="RUN")],
    address: Address = None,
    out: Annotated[str | None, Option(metavar="RUN", help="Default: in runs/.")] = None,
) -> None:
    """Copy a run to this machine."""
    is_job = address and not is_url(run) and "/" not in run
    copy = api.Job(run, str(address)).fetch(out) if is_job else _load_run_or_sweep(run).copy(out)
    stdout().say("The run is in ", (str(copy.path), "bold"))


def evaluate(
    run: RunPath,
    data: Annotated[
        str | None, Argument(help="Labelled images. Default: the run's test set.")
    ] = None,
    split: Annotated[SplitChoice | None, Option(help="Which images to score.")] = None,
    per_image: Annotated[
        str | None, Option(metavar="FILE", help="Write a CSV with a row for each image.")
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Score a run's model."""
    found = load_for_use(run, trust_code)
    scores = found.evaluate(
        data, split=split, per_image=per_image, overrides=parse_settings(settings)
    )
    if as_json:
        print_json(scores.model_dump(mode="json"))
        return
    show_evaluation(stdout(), scores, found.result, split or "test")
    if per_image:
        stdout().say("Wrote ", (per_image, "bold"))


def audit(
    data: Annotated[
        str, Argument(metavar="DATA_OR_SPEC", help="Data such as a folder of photos, or a spec.")
    ],
    settings: Settings = None,
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="The review page. Default: audit.html, or none with --json."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find likely label errors, and near duplicates across splits."""
    page = out or (None if as_json else "audit.html")
    result = api.audit(data, overrides=parse_settings(settings), out=page, progress=sys.stderr)
    if as_json:
        print_json(result.model_dump(mode="json"))
        return
    show_audit(stdout(), result)
    stdout().say("Wrote ", (str(page), "bold"), ". Open it to tick the pictures to leave out.")


def predict(
    run: Annotated[
        str, Argument(metavar="RUN", help="A run's folder, local or on S3, or a cluster's job.")
    ],
    paths: Annotated[
        list[str] | None, Argument(metavar="PATH...", help="Pictures, or folders or files of them.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many classes to give for each image.")] = 1,
    settings: Settings = None,
    # This does not read ORCHESTRATOR_ADDRESS, as the paths would then name another machine's files.
    address: Annotated[
        str | None, Option(metavar="URL", help="Label on this cluster, whose nodes see the paths.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Label images with a run's model, here or across a cluster."""
    if as_csv and as_json:
        raise InputError("choose one of --csv and --json")
    overrides = parse_settings(settings)

    def print_predictions(found: list[AnyPrediction]) -> None:
        if as_json:
            print_json(predictions.as_data(found))
        elif found:
            print_text(predictions.as_csv(found) if as_csv else predictions.as_table(found))
        if unfamiliar := sum(each.unfamiliar for each in found):
            TextConsole(sys.stderr).note(predictions.describe_unfamiliar(unfamiliar, len(found)))

    try:
        if address:
            job = _prediction_job(run, paths, address, top, overrides, trust_code)
            print_predictions(job.predictions(progress=sys.stderr))
        elif paths:
            loaded = load_for_use(run, trust_code)
            print_predictions(loaded.predict(paths, top=top, overrides=overrides))
        else:
            raise InputError("name the pictures to label after the run")
    except UnreadableError as error:
        print_predictions(error.predictions)
        raise


def export(
    run: RunPath,
    out: OutFile = None,
    format: Annotated[Literal["onnx", "pt2"] | None, Option(help="pt2 is torch.export's.")] = None,
    answers: Annotated[
        bool, Option("--answers", help="Add outputs for the label and for unfamiliar.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write the model as ONNX or for torch.export, and check that file against the run."""
    file = load_for_use(run, trust_code).export(out, format=format, answers=answers)
    stdout().say("Wrote ", (str(file), "bold"), ". Loaded back, it answers as the run does.")


def _load_run_or_sweep(path: str) -> api.Run | api.Sweep:
    is_sweep = SweepFolder(locate(path)).manifest_file.exists()
    return api.load_sweep(path) if is_sweep else api.load_run(path)


def load_for_use(path: str, trust_code: bool) -> api.Run:
    """Opens a run whose model is about to be used, and says so if that model is not final."""
    run = api.load_run(path, trust_code=trust_code)
    if warning := describe_unfinished(run.path, run.result):
        TextConsole(sys.stderr).note(warning)
    return run


def _prediction_job(
    run: str,
    paths: list[str] | None,
    address: str,
    top: int,
    overrides: dict[str, Any],
    trust_code: bool,
) -> PredictionJob:
    """Starts a job or, without paths, returns the earlier one that `run` names."""
    if not paths:
        if top > 1 or overrides:
            raise InputError("--top and --set are for a new job; name its pictures after the run")
        return find_prediction(run, address)
    if folder := local_run(run):
        load_for_use(str(folder), trust_code)
    job = start_prediction(run, paths, address, top=top, overrides=overrides, trust_code=trust_code)
    console, again = TextConsole(sys.stderr), command("predict", job.name, "--address", address)
    console.say("Job ", (job.name, "bold"), " is on the cluster. Ctrl-C stops it.")
    console.say("If the connection is lost, get its predictions with: ", again)
    return job


def _list_jobs(address: str, as_json: bool) -> None:
    jobs = api.list_jobs(address)
    if as_json:
        print_json(list(map(vars, jobs)))
    else:
        rows = ((job.name, job.status, f"{job.started:%Y-%m-%d %H:%M}") for job in jobs)
        print_text(plain_table(("Job", "Status", "Started"), rows))
