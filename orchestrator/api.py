"""What the commands, scripts and notebooks call.

NumPy and PyTorch are imported only once they are needed, so that a typo in a spec is reported,
and a stored run is shown, at once.
"""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from orchestrator.errors import InputError, RunError
from orchestrator.runs.folder import DEFAULT_PARENT, RunFolder
from orchestrator.runs.records import Outline, Placement, Result
from orchestrator.runs.results import read_result
from orchestrator.spec.loading import Origin, SpecSource, load_spec
from orchestrator.spec.root import Spec

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    path: Path
    result: Result

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.result.status})"


class RunFailedError(RunError):
    def __init__(self, run: Run) -> None:
        super().__init__(run.result.error)
        self.run = run


class RunInterrupted(KeyboardInterrupt):
    def __init__(self, run: Run) -> None:
        super().__init__(f"{run.path} can be resumed")
        self.run = run


def check(spec: SpecSource, *, overrides: Mapping[str, Any] = {}) -> Outline:
    """Checks a spec against its data, without training."""
    return _outline(*load_spec(spec, overrides))


def submit(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] = {},
    out: PathLike | None = None,
    progress: TextIO | None = None,
) -> Run:
    """Trains or searches. `spec` is a file or a mapping; `progress` gets the live console."""
    checked, origin = load_spec(spec, overrides)
    out = None if out is None else Path(out)
    if out:
        RunFolder(out).require_empty()
    outline = _outline(checked, origin)
    placement = _place(checked, origin, outline)

    from orchestrator.execution.lifecycle import begin

    folder = RunFolder.create(out, checked.name)
    with folder.claimed():
        folder.require_empty()
        begin(folder, checked, outline, placement)
        return _carry_out(folder, origin, progress)


def resume(
    run: PathLike,
    *,
    epochs: int | None = None,
    trials: int | None = None,
    progress: TextIO | None = None,
) -> Run:
    """Carries on a run that did not finish, or takes it up to a total of `epochs` or `trials`."""
    folder = RunFolder.open(Path(run))
    with folder.claimed():
        stored = folder.stored_result()
        if stored and stored.status == "finished" and epochs is None and trials is None:
            return Run(folder.path, stored)
        spec, origin = load_spec(folder.spec_file)
        if spec.has_trials and epochs is not None:
            raise InputError("trials cannot train longer; submit best.yaml, or add --trials")

        from orchestrator.execution.lifecycle import reopen, widen, with_more_trials

        if trials is not None:
            spec = with_more_trials(folder, trials)
        outline = _outline(spec, origin)
        reopen(folder, outline, _place(spec, origin, outline), epochs)
        if trials is not None:
            widen(folder, spec)
        return _carry_out(folder, origin, progress)


def load_run(run: PathLike) -> Run:
    folder = RunFolder.open(Path(run))
    return Run(folder.path, read_result(folder))


def list_runs(parent: PathLike = DEFAULT_PARENT) -> tuple[list[Run], list[str]]:
    """The runs in a folder, oldest first, and the reason for each one that cannot be read."""
    if Path(parent) != DEFAULT_PARENT and not Path(parent).is_dir():
        raise InputError(f"there is no folder {parent}")
    runs, problems = [], []
    for manifest in sorted(Path(parent).glob("*/run.json")):
        try:
            runs.append(load_run(manifest.parent))
        except InputError as error:
            problems.append(str(error))
    return sorted(runs, key=lambda run: run.result.started), problems


def _outline(spec: Spec, origin: Origin) -> Outline:
    from orchestrator.execution.outline import outline

    with origin.locating():
        return outline(spec)


def _place(spec: Spec, origin: Origin, outline: Outline) -> Placement:
    from orchestrator.execution.placement import place, this_machine

    with origin.locating():
        return place(spec, outline.data, this_machine(spec.resources.device))


def _carry_out(folder: RunFolder, origin: Origin, progress: TextIO | None) -> Run:
    from orchestrator.execution.lifecycle import carry_out
    from orchestrator.reporting.live import watching

    with watching(folder, progress) if progress else nullcontext():
        run = Run(folder.path, carry_out(folder, origin))
    if run.result.status == "interrupted":
        raise RunInterrupted(run)
    if run.result.status == "failed":
        raise RunFailedError(run)
    return run
