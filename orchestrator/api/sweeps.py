"""Opens stored sweeps, each of which is several runs that one command trained."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from orchestrator.api.runs import PathOrUrl, Run, RunFailedError, RunInterrupted, compare, load_run
from orchestrator.errors import RunError
from orchestrator.runs.comparison import Comparison
from orchestrator.runs.folder import DEFAULT_PARENT
from orchestrator.runs.records.sweep import SweepResult
from orchestrator.runs.sweep import SweepFolder, copy_sweep
from orchestrator.runs.trust import models_of, trust
from orchestrator.storage.locations import Location, locate


@dataclass(frozen=True)
class Sweep:
    """The runs of several specs, seeds or folds, as `submit`, `resume` and `load_sweep` give them.

    Example:
        >>> sweep = orchestrator.submit(["mlp.yaml", "cnn.yaml"], overrides={"repeats": 3})
        >>> best, second = sweep.compare().specs
        >>> best.name, second.gap.is_real
        ('cnn', True)
    """

    path: Location
    result: SweepResult

    def __repr__(self) -> str:
        return f"Sweep({str(self.path)!r}, {len(self.result.runs)} runs, {self.result.status})"

    @cached_property
    def runs(self) -> list[Run]:
        """The runs that have begun, in the order of the specs, the seeds and the folds."""
        return [load_run(folder.path) for folder in SweepFolder(self.path).begun()]

    def compare(self) -> Comparison:
        """Ranks the runs, and gives the mean and the spread of each spec that has several."""
        return compare(self.path)

    def copy(self, out: PathOrUrl | None = None) -> "Sweep":
        """Copies the sweep to a folder or to S3, by default under runs/, and opens the copy."""
        target = locate(out) if out else DEFAULT_PARENT / self.path.name
        return load_sweep(copy_sweep(SweepFolder(self.path), target).path)


# Whether `submit` returns a run or a sweep depends on the spec's content. With `Run | Sweep`, a
# type checker would demand an `isinstance` check in every program that trains a single run.
RunOrSweep: TypeAlias = Run | Any


class SweepFailedError(RunError):
    """Some runs of a sweep failed. The others were trained, and `sweep` has them all."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep.result.error)
        self.sweep = sweep


class SweepInterrupted(KeyboardInterrupt):
    """A sweep was stopped before its end. Pass `sweep` to `resume` to carry on."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(f"{sweep.path} can be resumed")
        self.sweep = sweep


def finished(work: Run | Sweep) -> RunOrSweep:
    """Returns the run or the sweep if it finished, or raises the exception for how it ended."""
    if work.result.status == "failed":
        raise RunFailedError(work) if isinstance(work, Run) else SweepFailedError(work)
    if work.result.status != "finished":
        raise RunInterrupted(work) if isinstance(work, Run) else SweepInterrupted(work)
    return work


def load_sweep(path: PathOrUrl, *, trust_code: bool = False) -> Sweep:
    """Opens a stored sweep, whether or not it has finished. `trust_code` is as in `load_run`."""
    folder = SweepFolder(locate(path))
    if trust_code:
        trust(models_of(folder))
    return Sweep(folder.path, folder.result())
