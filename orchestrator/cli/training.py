"""Defines the commands that start, follow and stop runs. Their docstrings are the help."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from typer import Argument, Exit, Option

from orchestrator import api
from orchestrator.cli.main import INTERRUPTED
from orchestrator.cli.options import Address, AsJson, RunPath, Settings, TrustCode, parse_settings
from orchestrator.errors import InputError
from orchestrator.launchers.jobs import STORAGE_VARIABLE
from orchestrator.reporting.console import TextConsole, command, print_json, print_text, stdout
from orchestrator.reporting.plan import show_data, show_estimate, show_plan
from orchestrator.reporting.summary import show_closing, show_next
from orchestrator.reporting.sweep import show_sweep
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.sweep import SweepFolder

SpecFile = Annotated[
    str, Argument(metavar="SPEC", help="A YAML file, or data such as a folder of photos.")
]
Time = Annotated[
    str | None,
    Option("--time", metavar="TIME", help="A time limit for the whole run, such as 90s or 10m."),
]
Out = Annotated[
    str | None, Option(metavar="RUN", help="The run's folder. By default it is made in runs/.")
]
Detach = Annotated[
    bool, Option("--detach", help="Exit as soon as the cluster has the job, which keeps running.")
]
JobName = Annotated[str, Argument(metavar="JOB", help="The job's name, as submit printed it.")]


def init(
    path: Annotated[
        str, Argument(help="A dataset: a folder, a table, an archive or another file.")
    ],
    settings: Settings = None,
    out: Annotated[
        str | None,
        Option(
            metavar="SPEC", help="The YAML file to write. By default it is named after the data."
        ),
    ] = None,
) -> None:
    """Write a first spec for your own data."""
    file = api.init(path, overrides=parse_settings(settings), out=out)
    print_text(file.read_text(encoding="utf-8"))
    stdout().line()
    stdout().say("Wrote ", (str(file), "bold"))
    show_next(stdout(), [command("check", file), command("submit", file)])


def check(
    spec: SpecFile,
    settings: Settings = None,
    time: Time = None,
    measure: Annotated[
        bool,
        Option(
            "--measure",
            help="For a list of layers, estimate the time from a few real training steps, "
            "instead of counting operations.",
        ),
    ] = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Show the layers, the data, any problem and the likely time, without training."""
    options: dict[str, Any] = {"progress": sys.stderr, "trust_code": trust_code, "measure": measure}
    plan = api.check(spec, overrides=_overrides(settings, time), **options)
    if as_json:
        print_json(plan.model_dump(mode="json"))
        return
    show_plan(console := stdout(), plan)
    show_data(console, plan.data)
    show_estimate(console, plan)
    flags = [word for setting in settings or () for word in ("--set", setting)]
    flags += ["--time", time] if time else []
    console.say(("The spec is valid.", "green"), " Run it with: ", command("submit", spec, *flags))


def submit(
    paths: Annotated[
        list[str],
        Argument(metavar="PATH...", help="Specs, folders of specs, or data such as photos."),
    ],
    settings: Settings = None,
    time: Time = None,
    out: Out = None,
    storage: Annotated[
        str | None,
        Option(
            envvar=STORAGE_VARIABLE,
            metavar="FOLDER",
            help="The folder in which new runs are stored, local or on S3.",
        ),
    ] = None,
    address: Address = None,
    detach: Detach = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Train a spec's model, or run its hyperparameter search.

    Given data instead of a spec, it chooses and trains the best model that fits into --time.

    Several specs, seeds or folds train together as a sweep, which ends with a comparison.
    """
    spec = paths[0] if len(paths) == 1 else paths
    arguments: dict[str, Any] = {"out": out, "storage": storage, "trust_code": trust_code}
    arguments["overrides"] = _overrides(settings, time)
    if address or detach:
        job = api.submit_job(spec, _required(address), progress=sys.stderr, **arguments)
        _follow_or_detach(job, out, detach, as_json)
    else:
        _follow(partial(api.submit, spec, **arguments), as_json)


def resume(
    run: RunPath,
    epochs: Annotated[
        int | None, Option(min=1, help="Train until the run has this many epochs in all.")
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, help="Search until the run has this many trials in all.")
    ] = None,
    settings: Settings = None,
    address: Address = None,
    detach: Detach = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Continue an interrupted run or sweep, or give a finished run more epochs or trials."""
    arguments: dict[str, Any] = {"epochs": epochs, "trials": trials, "trust_code": trust_code}
    arguments["overrides"] = parse_settings(settings)
    if address or detach:
        job = api.resume_job(run, _required(address), **arguments)
        _follow_or_detach(job, None, detach, as_json)
    else:
        _follow(partial(api.resume, run, **arguments), as_json)


def attach(job: JobName, address: Address = None, out: Out = None, as_json: AsJson = False) -> None:
    """Follow a cluster's job to its end, and copy its run to this machine."""
    found = api.Job(job, _required(address))
    _follow(partial(found.attach, out=out), as_json, found)


def stop(job: JobName, address: Address = None) -> None:
    """Stop a cluster's job. Its run can be resumed."""
    found = api.Job(job, _required(address))
    stdout().say(f"Stopped {job}." if found.stop() else f"{job} had ended already.")
    show_next(stdout(), [_command_for(found, "resume"), _command_for(found, "fetch")])


def _overrides(settings: list[str] | None, time: str | None) -> dict[str, Any]:
    return parse_settings([*(settings or ()), *([] if time is None else [f"train.time={time}"])])


def _follow_or_detach(job: api.Job, out: str | None, detach: bool, as_json: bool) -> None:
    console = TextConsole(sys.stderr if as_json else sys.stdout)
    console.say("Job ", (job.name, "bold"), " is on the cluster, and goes on if you leave.")
    if not detach:
        _follow(partial(job.attach, out=out), as_json, job)
        return
    show_next(console, [_command_for(job, "attach"), _command_for(job, "stop")])
    if as_json:
        print_json({"job": job.name, "address": job.address})


def _follow(
    start: Callable[..., api.Run | api.Sweep], as_json: bool, job: api.Job | None = None
) -> None:
    """Calls `start` with the live console, and sums up the run or the sweep however it ends."""
    stream = sys.stderr if as_json else sys.stdout

    def close(done: api.Run | api.Sweep) -> None:
        console, resume_command = TextConsole(stream), _command_for(job, "resume") if job else None
        if isinstance(done, api.Sweep):
            show_sweep(console, SweepFolder(done.path), done.result, resume_command)
        else:
            show_closing(console, RunFolder(done.path), done.result, resume_command)
        if as_json:
            print_json(done.result.model_dump(mode="json"))

    try:
        close(start(progress=stream))
    except (api.RunFailedError, api.SweepFailedError) as error:
        close(error.run if isinstance(error, api.RunFailedError) else error.sweep)
        raise
    except (api.RunInterrupted, api.SweepInterrupted) as error:
        close(error.run if isinstance(error, api.RunInterrupted) else error.sweep)
        raise Exit(INTERRUPTED) from None
    except KeyboardInterrupt:
        console = TextConsole(sys.stderr)
        console.say("Detached; the job goes on." if job else "interrupted before training began")
        show_next(console, [_command_for(job, "attach"), _command_for(job, "stop")] if job else [])
        raise Exit(INTERRUPTED) from None


def _command_for(job: api.Job, verb: str) -> str:
    return command(verb, job.name, "--address", job.address)


def _required(address: str | None) -> str:
    if not address:
        raise InputError(
            "this needs a cluster; give --address with a Ray dashboard's URL, or slurm"
        )
    return address
