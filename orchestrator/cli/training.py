"""The commands that lead to a run."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TextIO

import typer

from orchestrator import api
from orchestrator.cli.main import INTERRUPTED
from orchestrator.cli.shared import (
    Address,
    AsJson,
    RunPath,
    Settings,
    SpecFile,
    TrustCode,
    console,
    overrides,
    print_json,
    print_text,
    required,
)
from orchestrator.launchers.ray.job_messages import STORAGE_VARIABLE
from orchestrator.reporting.console import TextConsole, command
from orchestrator.reporting.plan import show_data, show_outline
from orchestrator.reporting.summary import show_closing, show_next
from orchestrator.runs.folder import RunFolder

Out = Annotated[
    str | None, typer.Option(metavar="RUN", help="The run's folder. Default: new, in runs/.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Leave once the cluster has the job.")]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="As submit printed it.")]


def init(
    path: Annotated[
        str, typer.Argument(help="A folder of class folders, or a CSV, npz or IDX file.")
    ],
    settings: Settings = None,
    out: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Default: named after the data.")
    ] = None,
) -> None:
    """Write a first spec for your own data."""
    file = api.init(path, overrides=overrides(settings), out=out)
    print_text(file.read_text(encoding="utf-8"))
    console().line()
    console().say("Wrote ", (str(file), "bold"))
    show_next(console(), [command("check", file), command("submit", file)])


def check(
    spec: SpecFile,
    settings: Settings = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Show the layers, the data and any problem, without training."""
    outline = api.check(
        spec, overrides=overrides(settings), progress=sys.stderr, trust_code=trust_code
    )
    if as_json:
        print_json(outline.model_dump(mode="json"))
        return
    show_outline(shown := console(), outline)
    show_data(shown, outline.data)
    options = (word for setting in settings or () for word in ("--set", setting))
    shown.say(("The spec is valid.", "green"), " Run it with: ", command("submit", spec, *options))


def submit(
    spec: SpecFile,
    settings: Settings = None,
    out: Out = None,
    storage: Annotated[
        str | None,
        typer.Option(
            envvar=STORAGE_VARIABLE, metavar="FOLDER", help="Where new runs go; may be on S3."
        ),
    ] = None,
    address: Address = None,
    detach: Detach = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Train the spec's model, or run its search."""
    options: dict[str, Any] = {
        "overrides": overrides(settings),
        "out": out,
        "storage": storage,
        "trust_code": trust_code,
    }
    if address or detach:
        job = api.submit_job(spec, required(address), progress=sys.stderr, **options)
        _hand_over(job, out, detach, as_json)
    else:
        _follow(partial(api.submit, spec, **options), as_json)


def resume(
    run: RunPath,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Train until the run has this many epochs in all.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="Search until the run has this many trials in all.")
    ] = None,
    settings: Settings = None,
    address: Address = None,
    detach: Detach = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Carry on an interrupted run, or give a finished one more epochs or trials."""
    options: dict[str, Any] = {
        "epochs": epochs,
        "trials": trials,
        "overrides": overrides(settings),
        "trust_code": trust_code,
    }
    if address or detach:
        job = api.resume_job(run, required(address), **options)
        _hand_over(job, None, detach, as_json)
    else:
        _follow(partial(api.resume, run, **options), as_json)


def attach(job: JobName, address: Address = None, out: Out = None, as_json: AsJson = False) -> None:
    """Follow a cluster's job to its end, and bring its run here."""
    found = api.Job(job, required(address))
    _follow(partial(found.attach, out=out), as_json, found)


def stop(job: JobName, address: Address = None) -> None:
    """Stop a cluster's job. Its run can be resumed."""
    found = api.Job(job, required(address))
    console().say(f"Stopped {job}." if found.stop() else f"{job} had ended already.")
    show_next(console(), [_about(found, "resume"), _about(found, "fetch")])


def _hand_over(job: api.Job, out: str | None, detach: bool, as_json: bool) -> None:
    shown = TextConsole(_progress(as_json))
    shown.say("Job ", (job.name, "bold"), " is on the cluster, and goes on if you leave.")
    if not detach:
        _follow(partial(job.attach, out=out), as_json, job)
        return
    show_next(shown, [_about(job, "attach"), _about(job, "stop")])
    if as_json:
        print_json({"job": job.name, "address": job.address})


def _follow(start: Callable[..., api.Run], as_json: bool, job: api.Job | None = None) -> None:
    stream = _progress(as_json)

    def close(run: api.Run) -> None:
        on_cluster = _about(job, "resume") if job else None
        show_closing(TextConsole(stream), RunFolder(run.path), run.result, on_cluster)
        if as_json:
            print_json(run.result.model_dump(mode="json"))

    try:
        close(start(progress=stream))
    except api.RunFailedError as failure:
        close(failure.run)
        raise
    except api.RunInterrupted as interruption:
        close(interruption.run)
        raise typer.Exit(INTERRUPTED) from None
    except KeyboardInterrupt:
        shown = TextConsole(sys.stderr)
        shown.say("Detached; the job goes on." if job else "interrupted before training began")
        show_next(shown, [_about(job, "attach"), _about(job, "stop")] if job else [])
        raise typer.Exit(INTERRUPTED) from None


def _progress(as_json: bool) -> TextIO:
    return sys.stderr if as_json else sys.stdout


def _about(job: api.Job, verb: str) -> str:
    return command(verb, job.name, "--address", job.address)
