"""Runs on a cluster. They go on whether or not anyone is watching."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from orchestrator.api.runs import PathOrUrl, Run, finished, load_run
from orchestrator.api.specs import load_trusted_spec
from orchestrator.runs.folder import RunFolder, fresh_name
from orchestrator.runs.trust import trust, trusted_digests
from orchestrator.spec.loading import SpecSource
from orchestrator.storage.locations import locate

if TYPE_CHECKING:
    from orchestrator.launchers.ray.dashboard import Dashboard
    from orchestrator.launchers.ray.jobs import JobSummary


@dataclass(frozen=True)
class Job:
    name: str
    address: str
    trust_code: bool = field(default=False, repr=False, compare=False)
    """Whether the user allowed the run's code, which is remembered once the run is here."""

    def attach(self, *, out: PathOrUrl | None = None, progress: TextIO | None = None) -> Run:
        """Waits for the job to end, and brings its run to `out`, or under runs/."""
        from orchestrator.launchers.ray.jobs import follow_job
        from orchestrator.reporting.live import announcer, watching

        show = partial(watching, stream=progress)
        folder = follow_job(_dashboard(self.address), self.name, announcer(progress), show)
        return finished(self._bring_home(folder, out))

    def fetch(self, out: PathOrUrl | None = None) -> Run:
        """Brings the run as it stands, without waiting."""
        from orchestrator.launchers.ray.jobs import run_of

        return self._bring_home(run_of(_dashboard(self.address), self.name), out)

    def stop(self) -> bool:
        """Returns whether it was still under way. Its run can be resumed."""
        from orchestrator.launchers.ray.jobs import stop_job

        return stop_job(_dashboard(self.address), self.name)

    def _bring_home(self, folder: RunFolder, out: PathOrUrl | None) -> Run:
        from orchestrator.launchers.ray.jobs import bring_home

        here = bring_home(folder, locate(out) if out else None)
        return load_run(here.path, trust_code=self.trust_code)


def submit_job(
    spec: SpecSource,
    address: str,
    *,
    overrides: Mapping[str, Any] = {},
    out: PathOrUrl | None = None,
    storage: PathOrUrl | None = None,
    progress: TextIO | None = None,
    trust_code: bool = False,
) -> Job:
    """Returns as soon as the cluster has the job."""
    checked, origin = load_trusted_spec(spec, overrides, trust_code)
    trust([checked.model])  # The run will come back with a copy of this code.
    from orchestrator.launchers.ray.job_package import pack_submission
    from orchestrator.launchers.ray.jobs import start_job
    from orchestrator.reporting.live import decoding

    target = locate(out) if out else None
    if isinstance(target, Path):
        RunFolder(target := target.absolute()).require_empty()
    dashboard, name = _dashboard(address), fresh_name(checked.name, salted=True)
    home, parent = (str(each) if each else None for each in (target, storage))
    with origin.locating(), decoding(progress) as on_progress:
        package = pack_submission(name, checked, origin, home, parent, on_progress)
    start_job(dashboard, name, package)
    return Job(name, address)


def resume_job(
    run: PathOrUrl | Run,
    address: str,
    *,
    epochs: int | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] = {},
    trust_code: bool = False,
) -> Job:
    """`run` is an earlier job's name, or a run's folder as the cluster sees it."""
    from orchestrator.launchers.ray.job_messages import Request, Resumption
    from orchestrator.launchers.ray.job_package import pack
    from orchestrator.launchers.ray.jobs import start_job

    name = fresh_name("resume", salted=True)
    if isinstance(run, Run):
        run = run.path.absolute() if isinstance(run.path, Path) else run.path
    elif "/" in str(run) and isinstance(place := locate(run), Path) and place.exists():
        run = place.absolute()  # The job starts in another folder.
    task = Resumption(
        run=str(run),
        epochs=epochs,
        trials=trials,
        overrides=dict(overrides),
        trusted_digests=trusted_digests(),
        trust_code=trust_code,
    )
    start_job(_dashboard(address), name, pack(Request(job=name, task=task), {}))
    return Job(name, address, trust_code)


def list_jobs(address: str) -> "list[JobSummary]":
    from orchestrator.launchers.ray import jobs

    return jobs.list_jobs(_dashboard(address))


def _dashboard(address: str) -> "Dashboard":
    from orchestrator.launchers.ray.dashboard import Dashboard

    return Dashboard(address)
