"""From data to a spec, and from a spec to a run."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from orchestrator.api.jobs import resume_job, submit_job
from orchestrator.api.runs import PathOrUrl, Run, finished, open_folder
from orchestrator.api.specs import load_trusted_spec
from orchestrator.runs.folder import DEFAULT_PARENT
from orchestrator.runs.records.run import RunPlan
from orchestrator.runs.trust import models_of, require_trusted
from orchestrator.spec.loading import SpecSource
from orchestrator.storage.locations import locate

if TYPE_CHECKING:
    from orchestrator.workflows.train import TrainWorkflow


def init(
    data: PathOrUrl, *, overrides: Mapping[str, Any] = {}, out: PathOrUrl | None = None
) -> Path:
    """Writes a spec that suits a folder of pictures, or a CSV, npz or IDX file."""
    from orchestrator.api.starter import write_starter

    return write_starter(locate(data), overrides, locate(out) if out else None)


def check(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] = {},
    progress: TextIO | None = None,
    trust_code: bool = False,
) -> RunPlan:
    """Checks a spec against its data, without training."""
    checked, origin = load_trusted_spec(spec, overrides, trust_code)
    return _launcher(progress).outline(checked, origin)


def submit(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] = {},
    out: PathOrUrl | None = None,
    storage: PathOrUrl | None = None,
    address: str | None = None,
    progress: TextIO | None = None,
    trust_code: bool = False,
) -> Run:
    """Trains or searches. `spec` is a file or a mapping; `progress` gets the live console.

    `out` is the run's folder, by default a new one under `storage`. `address` names a cluster.
    `trust_code` is needed only for a spec that takes its model file from someone else's run.
    """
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
    checked, origin = load_trusted_spec(spec, overrides, trust_code)
    places = locate(out) if out else None, locate(storage or DEFAULT_PARENT)
    folder, result = _launcher(progress).submit(checked, origin, *places)
    return finished(Run(folder.path, result))


def resume(
    run: PathOrUrl | Run,
    *,
    epochs: int | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] = {},
    address: str | None = None,
    progress: TextIO | None = None,
    trust_code: bool = False,
) -> Run:
    """Carries on a run that did not finish, or takes it up to a total of `epochs` or `trials`."""
    if address:
        job = resume_job(
            run, address, epochs=epochs, trials=trials, overrides=overrides, trust_code=trust_code
        )
        return job.attach(progress=progress)
    folder = open_folder(run, trust_code)
    require_trusted(models_of(folder))
    return finished(Run(folder.path, _launcher(progress).resume(folder, epochs, trials, overrides)))


def _launcher(progress: TextIO | None) -> "TrainWorkflow":
    from orchestrator.reporting.live import decoding, watching
    from orchestrator.workflows.train import TrainWorkflow

    return TrainWorkflow(
        decoding=partial(decoding, progress), watching=partial(watching, stream=progress)
    )
