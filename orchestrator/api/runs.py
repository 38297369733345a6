"""Stored runs, and using their models."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.api.overwriting import require_replaceable
from orchestrator.errors import InputError, RunError
from orchestrator.runs.answers import Prediction
from orchestrator.runs.comparison import Comparison, compare_runs
from orchestrator.runs.copies import copy_run
from orchestrator.runs.folder import DEFAULT_PARENT, RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import TrialSummary
from orchestrator.runs.records.training import Epoch, Scores
from orchestrator.runs.results import read_result
from orchestrator.runs.trust import models_of, trust
from orchestrator.storage.locations import Location, Remote, locate

if TYPE_CHECKING:
    from orchestrator.inference.inputs import Input
    from orchestrator.inference.predictor import Predictor

PathOrUrl = str | os.PathLike[str] | Remote


@dataclass(frozen=True)
class Run:
    path: Location
    result: Result

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.result.status})"

    @property
    def history(self) -> list[Epoch]:
        """For a search, the winner's."""
        return self.result.history

    @property
    def trials(self) -> list[TrialSummary]:
        return self.result.trials or []

    def predict(
        self, inputs: "Input | Iterable[Input]", *, top: int = 1, overrides: Mapping[str, Any] = {}
    ) -> list[Prediction]:
        """Takes picture files, folders, CSV or npz files, Pillow images and arrays of images.

        If some pictures cannot be read, `UnreadableError` names them, and holds the other answers.
        """
        from orchestrator.inference.prediction import predict

        return predict(RunFolder(self.path), self._model, inputs, top, overrides)

    def evaluate(
        self, data: PathOrUrl | None = None, *, overrides: Mapping[str, Any] = {}
    ) -> Scores:
        """On the run's test set, or on labelled data in any form that a spec takes."""
        from orchestrator.inference.evaluation import evaluate

        return evaluate(
            RunFolder(self.path), self._model, locate(data) if data else None, overrides
        )

    def export(
        self, out: PathOrUrl | None = None, *, format: Literal["onnx", "pt2"] | None = None
    ) -> Location:
        """The format follows from the name, which by default is model.onnx in the run's folder."""
        from orchestrator.inference.export import export

        target = locate(out) if out else self.path / f"model.{format or 'onnx'}"
        require_replaceable(target, "an export")
        export(RunFolder(self.path), target, format)
        return target

    def report(self, out: PathOrUrl | None = None) -> Location:
        return report([self], out)

    def copy(self, out: PathOrUrl | None = None) -> "Run":
        """To or from S3, for instance. By default it goes under runs/."""
        target = locate(out) if out else DEFAULT_PARENT / self.path.name
        return load_run(copy_run(RunFolder(self.path), target).path)

    @cached_property
    def _model(self) -> "Predictor":
        from orchestrator.inference.predictor import Predictor, best_device

        return Predictor(RunFolder(self.path), best_device())


Runs = Iterable[PathOrUrl | Run] | PathOrUrl | Run


class RunFailedError(RunError):
    def __init__(self, run: Run) -> None:
        super().__init__(run.result.error)
        self.run = run


class RunInterrupted(KeyboardInterrupt):
    def __init__(self, run: Run) -> None:
        super().__init__(f"{run.path} can be resumed")
        self.run = run


def finished(run: Run) -> Run:
    if run.result.status == "failed":
        raise RunFailedError(run)
    if run.result.status != "finished":
        raise RunInterrupted(run)
    return run


def open_folder(run: PathOrUrl | Run, trust_code: bool = False) -> RunFolder:
    folder = RunFolder.open(run.path if isinstance(run, Run) else locate(run))
    if trust_code:
        trust(models_of(folder))
    return folder


def load_run(run: PathOrUrl | Run, *, trust_code: bool = False) -> Run:
    """Opens a stored run. `trust_code` allows its model file to be executed, now and later."""
    folder = open_folder(run, trust_code)
    return Run(folder.path, read_result(folder))


def list_runs(parent: PathOrUrl = DEFAULT_PARENT) -> tuple[list[Run], list[str]]:
    """The runs in a folder, oldest first, and the reason for each one that cannot be read."""
    folder = locate(parent)
    if isinstance(folder, Path) and folder != DEFAULT_PARENT and not folder.is_dir():
        raise InputError(f"there is no folder {parent}")
    runs, problems = [], []
    for manifest in folder.glob("*/run.json"):
        try:
            runs.append(load_run(manifest.parent))
        except InputError as error:
            problems.append(str(error))
    return sorted(runs, key=lambda run: (run.result.started, run.path.name)), sorted(problems)


def compare(runs: Runs) -> Comparison:
    """Ranks runs by their `train.metric` on validation data, and lists what differs."""
    return compare_runs(_open_folders(runs, "compare"))


def report(runs: Runs, out: PathOrUrl | None = None, *, trust_code: bool = False) -> Location:
    """One HTML file. By default it is report.html in a run's folder, or comparison.html here."""
    from orchestrator.reporting.html.page import write_report

    folders = _open_folders(runs, "report on", trust_code)
    target = folders[0].path / "report.html" if len(folders) == 1 else Path("comparison.html")
    target = locate(out) if out else target
    if not target.name.lower().endswith((".html", ".htm")):
        raise InputError(f"a report's name ends in .html, unlike {target}")
    require_replaceable(target, "a report")
    gallery = None
    if len(folders) == 1:
        from orchestrator.inference.gallery import make_gallery

        gallery = make_gallery(folders[0])
    write_report(folders, gallery, target)
    return target


def _open_folders(runs: Runs, verb: str, trust_code: bool = False) -> list[RunFolder]:
    several = [runs] if isinstance(runs, str | os.PathLike | Remote | Run) else list(runs)
    if not several:
        raise InputError(f"there are no runs to {verb}; name at least one")
    return [open_folder(run, trust_code) for run in several]
