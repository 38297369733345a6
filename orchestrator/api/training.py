"""Checks specs and machines, trains and resumes runs, and manages the cache of their data."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from orchestrator.api.jobs import resume_job, submit_job
from orchestrator.api.runs import PathOrUrl, Run, open_folder
from orchestrator.api.specs import load_trusted_spec, load_trusted_specs
from orchestrator.api.sweeps import RunOrSweep, Sweep, finished, load_sweep
from orchestrator.runs.folder import DEFAULT_PARENT
from orchestrator.runs.records.doctor import Checkup
from orchestrator.runs.records.run import RunPlan
from orchestrator.runs.sweep import SweepFolder, open_run_or_sweep
from orchestrator.runs.trust import models_of, require_trusted, trust
from orchestrator.spec.loading import SpecSource
from orchestrator.storage.locations import locate
from orchestrator.training.user_callbacks import NO_CALLBACKS, Callback, CallbackList

if TYPE_CHECKING:
    from orchestrator.data.cache import CacheEntryInfo
    from orchestrator.workflows.sweep import SweepWorkflow
    from orchestrator.workflows.train import TrainWorkflow


def check(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] = {},
    progress: TextIO | None = None,
    trust_code: bool = False,
    measure: bool = False,
) -> RunPlan:
    """Checks a spec against its data without training, and returns the data's summary and layers.

    The plan also has an `estimate` of the run's time. For a list of layers, that comes from
    counting operations, unless `measure` asks to time a few steps. The other arguments are those
    of `submit`. Any problem raises an `InputError`.
    """
    checked, origin = load_trusted_spec(spec, overrides, trust_code)
    return _workflow(progress).check(checked, origin, measure=measure)


def submit(
    spec: SpecSource | Sequence[SpecSource],
    *,
    overrides: Mapping[str, Any] = {},
    out: PathOrUrl | None = None,
    storage: PathOrUrl | None = None,
    address: str | None = None,
    progress: TextIO | None = None,
    trust_code: bool = False,
    callbacks: Sequence[Callback] = (),
) -> RunOrSweep:
    """Trains a spec's model, or runs its search, and returns the finished run.

    Several specs, a folder of specs, `repeats` and `data.folds` give a `Sweep` of runs instead.

    Args:
        spec: The path of a YAML file, or a mapping with the same content. It may also be the path
            of data, which then gets the spec that `init` would write, or a list of any of these.
        overrides: Values that replace the spec's, by dotted path.
        out: The run's folder, local or on S3. It must be new or empty.
        storage: Where a new folder is made if there is no `out`. The default is runs/.
        address: Where to train in place of this machine: a Ray cluster's dashboard URL, or
            `slurm` followed by any options for sbatch.
        progress: A stream for the live console, such as `sys.stdout`. By default it is silent.
        trust_code: Allows a spec to take its model's Python file from someone else's run.
        callbacks: Your own `Callback`s. A run does not store them, so give them to `resume` too.

    Raises:
        InputError: The spec or its data cannot be used. No run folder was made.
        RunFailedError, RunInterrupted: Training did not finish. The exception has the `run`.
        SweepFailedError, SweepInterrupted: The same for a sweep. The exception has the `sweep`.

    Example:
        >>> run = orchestrator.submit("cnn.yaml", overrides={"train.epochs": 2})
        >>> run.result.status, len(run.history)
        ('finished', 2)
    """
    checked_callbacks = CallbackList.checked(callbacks, address)
    if address:
        job = submit_job(
            spec,
            address,
            overrides=overrides,
            out=out,
            storage=storage,
            progress=progress,
            trust_code=trust_code,
        )
        return job.attach(out=out, progress=progress)
    started = time.time()
    specs, is_sweep = load_trusted_specs(spec, overrides, trust_code)
    target, parent = locate(out) if out else None, locate(storage or DEFAULT_PARENT)
    workflow = _workflow(progress, started, checked_callbacks)
    if is_sweep:
        sweep = _for_sweeps(workflow, progress).submit(specs, target, parent)
        return finished(load_sweep(sweep.path))
    folder, result = workflow.submit(*specs[0], target, parent)
    return finished(Run(folder.path, result))


def resume(
    run: PathOrUrl | Run | Sweep,
    *,
    epochs: int | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] = {},
    address: str | None = None,
    progress: TextIO | None = None,
    trust_code: bool = False,
    callbacks: Sequence[Callback] = (),
) -> RunOrSweep:
    """Continues a run from its last checkpoint, or extends a finished one, and returns it.

    For a sweep, it trains every run that has not finished. The other arguments, and the
    exceptions, are those of `submit`.

    Args:
        run: The run or its folder. With `address`, it may also be the name of a job.
        epochs: Trains until the run has this many epochs in all.
        trials: Searches until the run has this many trials in all.
        overrides: May change only where the data is, `resources`, `loggers` and `train.accumulate`.
    """
    checked_callbacks = CallbackList.checked(callbacks, address)
    if address:
        job = resume_job(
            run, address, epochs=epochs, trials=trials, overrides=overrides, trust_code=trust_code
        )
        return job.attach(progress=progress)
    workflow = _workflow(progress, callbacks=checked_callbacks)
    path = run.path if isinstance(run, Run | Sweep) else locate(run)
    if isinstance(sweep := open_run_or_sweep(path), SweepFolder):
        (trust if trust_code else require_trusted)(models_of(sweep))
        _for_sweeps(workflow, progress).resume(sweep, epochs, trials, overrides)
        return finished(load_sweep(path))
    folder = open_folder(path, trust_code)
    require_trusted(models_of(folder))
    return finished(Run(folder.path, workflow.resume(folder, epochs, trials, overrides)))


def doctor(*, progress: TextIO | None = None) -> Checkup:
    """Checks this machine's devices, drivers and Ray with a few short training runs.

    A check that failed has a `fix`, and makes the result's `ok` false. Each check is printed to
    `progress` as soon as it ends.
    """
    from orchestrator.reporting.console import TextConsole
    from orchestrator.reporting.doctor import show_check
    from orchestrator.workflows.doctor import examine

    return examine(partial(show_check, TextConsole(progress)) if progress else lambda check: None)


def list_cache() -> "list[CacheEntryInfo]":
    """Lists the datasets that `check` and `submit` have decoded into this machine's cache."""
    from orchestrator.data import cache

    return cache.list_cache()


def clear_cache() -> None:
    """Removes the decoded datasets and the cached features, which are made again when needed."""
    from orchestrator.data import cache

    cache.clear_cache()


def _workflow(
    progress: TextIO | None, started: float | None = None, callbacks: CallbackList = NO_CALLBACKS
) -> "TrainWorkflow":
    from orchestrator.launchers.local import LocalLauncher
    from orchestrator.reporting.live import decoding, watching
    from orchestrator.workflows.train import TrainWorkflow

    return TrainWorkflow(
        LocalLauncher(callbacks),
        decoding=partial(decoding, progress),
        watching=partial(watching, stream=progress),
        started=started or time.time(),
    )


def _for_sweeps(single: "TrainWorkflow", progress: TextIO | None) -> "SweepWorkflow":
    from orchestrator.reporting.sweep import watching_sweep
    from orchestrator.workflows.sweep import SweepWorkflow

    return SweepWorkflow(single, partial(watching_sweep, stream=progress))
