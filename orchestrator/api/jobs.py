"""Starts and manages runs on a cluster, which go on whether or not anyone is watching.

The code that packs a job and the live console are imported late, so that other commands start fast.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from orchestrator.api.runs import PathOrUrl, Run, load_run
from orchestrator.api.specs import load_trusted_specs
from orchestrator.api.sweeps import RunOrSweep, Sweep, finished, load_sweep
from orchestrator.launchers.jobs import JobRequest, JobSummary, Resumption, Submission, connect
from orchestrator.runs.folder import DEFAULT_PARENT, RunFolder, copy_run, fresh_name
from orchestrator.runs.sweep import RunOrSweepFolder, SweepFolder, copy_sweep, sweep_name
from orchestrator.runs.trust import trust, trusted_digests
from orchestrator.spec.loading import SpecSource, with_absolute_data_paths
from orchestrator.storage.locations import locate


@dataclass(frozen=True)
class Job:
    """A handle on a cluster's job, which `submit_job` and `resume_job` return."""

    name: str
    address: str
    trust_code: bool = field(default=False, repr=False, compare=False)
    """Whether the user trusts the run's Python code. This is recorded when the run is copied."""

    def attach(self, *, out: PathOrUrl | None = None, progress: TextIO | None = None) -> RunOrSweep:
        """Wait for the job to end, and copy its run to `out`, or under runs/."""
        from orchestrator.reporting.live import line_printer
        from orchestrator.reporting.sweep import watching_either

        show = partial(watching_either, stream=progress)
        folder = connect(self.address).follow(self.name, line_printer(progress), show)
        return finished(self._copy(folder, out))

    def fetch(self, out: PathOrUrl | None = None) -> RunOrSweep:
        """Copy the run as it stands, without waiting."""
        return self._copy(connect(self.address).open_run(self.name), out)

    def stop(self) -> bool:
        """Stop the job, and return whether it was still active. Its run can be resumed."""
        return connect(self.address).stop(self.name)

    def _copy(self, folder: RunOrSweepFolder, out: PathOrUrl | None) -> Run | Sweep:
        """Copy the run, unless it is on this machine already and no `out` is given."""
        default = (
            folder.path if isinstance(folder.path, Path) else DEFAULT_PARENT / folder.path.name
        )
        target = locate(out) if out else default
        if isinstance(folder, SweepFolder):
            return load_sweep(copy_sweep(folder, target).path, trust_code=self.trust_code)
        return load_run(copy_run(folder, target).path, trust_code=self.trust_code)


def submit_job(
    spec: SpecSource | Sequence[SpecSource],
    address: str,
    *,
    overrides: Mapping[str, Any] = {},
    out: PathOrUrl | None = None,
    storage: PathOrUrl | None = None,
    progress: TextIO | None = None,
    trust_code: bool = False,
) -> Job:
    """Start a new run or sweep on a cluster, and return as soon as the cluster has the job."""
    specs, is_sweep = load_trusted_specs(spec, overrides, trust_code)
    # The fetched run will hold a copy of the user's own code, which should need no --trust-code.
    trust(each.model for each, _ in specs)
    from orchestrator.launchers.job_package import pack, pack_spec
    from orchestrator.reporting.live import decoding
    from orchestrator.workflows.downloads import download_for_nodes

    target = locate(out) if out else None
    if isinstance(target, Path):
        RunFolder(target := target.absolute()).require_empty()
    client, files, sent = connect(address), dict[str, bytes](), []
    for each, origin in specs:
        with origin.locating(), decoding(progress) as on_progress:
            if client.shares_files:
                download_for_nodes(each, on_progress)
            sent.append(
                pack_spec(each, origin, files, on_progress, with_data=not client.shares_files)
            )
    folder, parent = (str(each) if each else None for each in (target, storage))
    task = Submission(specs=sent, is_sweep=is_sweep, out=folder, storage=parent)
    name = fresh_name(sweep_name([each for each, _ in specs]), salted=True)
    client.submit(name, pack(JobRequest(job=name, task=task), files))
    return Job(name, address)


def resume_job(
    run: PathOrUrl | Run | Sweep,
    address: str,
    *,
    epochs: int | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] = {},
    trust_code: bool = False,
) -> Job:
    """Resume an earlier job, given its name or its run's folder as the cluster sees it."""
    from orchestrator.launchers.job_package import pack

    client, name = connect(address), fresh_name("resume", salted=True)
    if isinstance(run, Run | Sweep):
        run = run.path.absolute() if isinstance(run.path, Path) else run.path
    elif client.shares_files or "/" in str(run):
        run = _absolute_if_here(str(run))
    task = Resumption(
        run=str(run),
        epochs=epochs,
        trials=trials,
        overrides=with_absolute_data_paths(overrides),
        trusted_digests=trusted_digests(),
        trust_code=trust_code,
    )
    client.submit(name, pack(JobRequest(job=name, task=task), {}))
    return Job(name, address, trust_code)


def list_jobs(address: str) -> list[JobSummary]:
    """List a cluster's jobs, oldest first."""
    return connect(address).list_jobs()


def _absolute_if_here(text: str) -> str:
    """Make a path absolute if it exists here, because the job has another working folder."""
    path = locate(text)
    return str(path.absolute()) if isinstance(path, Path) and path.exists() else text
