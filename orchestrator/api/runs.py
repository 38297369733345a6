"""Opens, compares and reports on stored runs, and uses their models."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

from orchestrator.api.batch_prediction import start_prediction
from orchestrator.api.output_files import (
    require_replaceable,
    require_replaceable_page,
    require_unedited,
)
from orchestrator.errors import InputError, RunError
from orchestrator.runs.comparison import Comparison, compare_runs
from orchestrator.runs.folder import DEFAULT_PARENT, SWEEP_FILE, RunFolder, copy_run
from orchestrator.runs.per_image import ImageResult, SplitChoice
from orchestrator.runs.predictions import AnyPrediction
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import TrialSummary
from orchestrator.runs.records.training import Epoch, Scores
from orchestrator.runs.results import read_result
from orchestrator.runs.sweep import SweepFolder
from orchestrator.runs.trust import models_of, trust
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location, RemotePath, locate

if TYPE_CHECKING:
    from orchestrator.inference.base import BasePredictor
    from orchestrator.inference.chunks import Input
    from orchestrator.inference.predictor import Predictor

PathOrUrl = str | os.PathLike[str] | RemotePath


@dataclass(frozen=True)
class Run:
    """A run's folder and its result, as `submit`, `resume` and `load_run` return it.

    Example:
        >>> run = orchestrator.load_run("runs/photos")
        >>> run.result.test.accuracy, run.predict("new.jpg")[0].label
        (0.923, 'tulip')
    """

    path: Location
    result: Result

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.result.status})"

    @property
    def history(self) -> list[Epoch]:
        """The losses and metrics of each epoch. For a search, they are the winning trial's."""
        return self.result.history

    @property
    def trials(self) -> list[TrialSummary]:
        """The trials of a search or an ensemble. A plain run has none."""
        return self.result.trials or []

    def predict(
        self,
        inputs: "Input | Iterable[Input]",
        *,
        top: int = 1,
        overrides: Mapping[str, Any] = {},
        address: str | None = None,
        progress: TextIO | None = None,
    ) -> list[AnyPrediction]:
        """Labels images, and returns a `Prediction`, `TagPrediction` or `ValuePrediction` for each.

        Args:
            inputs: Picture files, folders, CSV or npz files, Pillow images or arrays of images.
                Pictures and their folders may be on S3.
            top: How many of the likeliest classes each prediction lists.
            overrides: Settings for reading the inputs, such as `{"data.pixel_range": [0, 1]}`.
            address: A cluster's dashboard. Its nodes then do the work, and must see the inputs.
            progress: Where the cluster's progress is shown, such as `sys.stderr`.

        Raises:
            UnreadableError: Some pictures could not be read. It holds the other predictions.
        """
        if address:
            job = start_prediction(self.path, inputs, address, top=top, overrides=overrides)
            return job.predictions(progress=progress)
        from orchestrator.inference.chunks import into_chunks, list_inputs
        from orchestrator.inference.runtimes import suits_onnx

        chunks = into_chunks(list_inputs(inputs))
        model = self._cpu_predictor if suits_onnx(self._folder, chunks) else self._predictor
        return model.predict(chunks, top, overrides)

    def evaluate(
        self,
        data: PathOrUrl | None = None,
        *,
        split: SplitChoice | None = None,
        per_image: PathOrUrl | None = None,
        overrides: Mapping[str, Any] = {},
    ) -> Scores:
        """Scores the model on the run's test set, on another split, or on other labelled data.

        Args:
            data: Labelled images in any form that a spec takes. Those that the run trained or
                validated on are left out, and the result is an `Evaluation`, which counts them.
            split: "train", "validation", "test" or "all", of the run's data or of `data`.
            per_image: A CSV file to write, with a row for each image that is scored.
            overrides: Settings for reading the data, such as `{"data.label_column": "kind"}`.
        """
        from orchestrator.inference.evaluation import evaluate
        from orchestrator.reporting.per_image import results_as_csv

        if target := locate(per_image) if per_image else None:
            require_replaceable(target, "a per-image file", "--per-image")
        source = locate(data) if data else None
        scores, images = evaluate(self._predictor, source, overrides, split, per_image=bool(target))
        if target:
            require_unedited(target, table := results_as_csv(images))
            target.parent.mkdir(parents=True, exist_ok=True)
            write_text(target, table)
        return scores

    def per_image(
        self,
        data: PathOrUrl | None = None,
        *,
        split: SplitChoice | None = None,
        overrides: Mapping[str, Any] = {},
    ) -> list[ImageResult]:
        """Returns the label and the model's prediction for each image that `evaluate` scores.

        Example:
            >>> [each.path for each in run.per_image() if each.prediction != each.label]
            ['rose/17.jpg', 'tulip/4.jpg']
        """
        from orchestrator.inference.evaluation import evaluate

        source = locate(data) if data else None
        return evaluate(self._predictor, source, overrides, split, per_image=True).images

    def export(
        self,
        out: PathOrUrl | None = None,
        *,
        format: Literal["onnx", "pt2"] | None = None,
        answers: bool = False,
    ) -> Location:
        """Writes the model for use without this package, checks the file, and returns its path.

        Args:
            out: The file to write. By default it is model.onnx, or model.pt2, in the run's folder.
            format: ONNX, or torch.export's "pt2". By default it follows from the file's name.
            answers: Adds outputs for the label and for `unfamiliar`, as `predict` gives them.
        """
        from orchestrator.inference.export import export

        target = locate(out) if out else self.path / f"model.{format or 'onnx'}"
        require_replaceable(target, "an export")
        export(RunFolder(self.path), target, format, answers)
        return target

    def report(self, out: PathOrUrl | None = None) -> Location:
        """Writes an HTML report, by default into the run's folder, and returns its path."""
        return report([self], out)

    def copy(self, out: PathOrUrl | None = None) -> "Run":
        """Copies the run to a local folder or to S3, by default under runs/, and opens the copy."""
        target = locate(out) if out else DEFAULT_PARENT / self.path.name
        return load_run(copy_run(RunFolder(self.path), target).path)

    @cached_property
    def _folder(self) -> RunFolder:
        return RunFolder(self.path)

    @cached_property
    def _predictor(self) -> "Predictor":
        from orchestrator.inference.runtimes import pytorch_predictor

        return pytorch_predictor(self._folder)

    @cached_property
    def _cpu_predictor(self) -> "BasePredictor":
        from orchestrator.inference.runtimes import cpu_predictor

        return cpu_predictor(self._folder)


Runs = Iterable[PathOrUrl | Run] | PathOrUrl | Run


class RunFailedError(RunError):
    """Training failed. `run` holds the error, the diagnosis and the epochs that ended."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.result.error)
        self.run = run


class RunInterrupted(KeyboardInterrupt):
    """Training was stopped before its end. Pass `run` to `resume` to carry on."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"{run.path} can be resumed")
        self.run = run


def open_folder(run: PathOrUrl | Run, trust_code: bool = False) -> RunFolder:
    """Opens a run's folder. `trust_code` records that its Python code may be executed."""
    folder = RunFolder.open(run.path if isinstance(run, Run) else locate(run))
    if trust_code:
        trust(models_of(folder))
    return folder


def load_run(run: PathOrUrl | Run, *, trust_code: bool = False) -> Run:
    """Opens a stored run, whether or not it has finished. Its model loads on first use.

    Args:
        run: The run's folder, as a local path or an s3:// URL.
        trust_code: Allows the Python code in someone else's run to be executed, now and later.
    """
    folder = open_folder(run, trust_code)
    return Run(folder.path, read_result(folder))


def list_runs(parent: PathOrUrl = DEFAULT_PARENT) -> tuple[list[Run], list[str]]:
    """Returns the runs in a folder, oldest first, and a message for each unreadable one."""
    folder = locate(parent)
    if isinstance(folder, Path) and folder != DEFAULT_PARENT and not folder.is_dir():
        raise InputError(f"there is no folder {parent}")
    runs, problems = [], []
    sweeps = [each.parent for each in folder.glob(f"*/{SWEEP_FILE}")]
    for manifest in (file for each in (folder, *sweeps) for file in each.glob("*/run.json")):
        try:
            runs.append(load_run(manifest.parent))
        except InputError as error:
            problems.append(str(error))
    return sorted(runs, key=lambda run: (run.result.started, run.path.name)), sorted(problems)


def compare(runs: Runs) -> Comparison:
    """Ranks runs by their `train.metric` on validation data, and lists how their specs differ.

    Example:
        >>> best = orchestrator.compare(["runs/small", "runs/large"]).entries[0]
        >>> best.path, best.values
        ('runs/large', {'train.epochs': 20})
    """
    return compare_runs(_open_folders(runs, "compare"))


def report(runs: Runs, out: PathOrUrl | None = None, *, trust_code: bool = False) -> Location:
    """Writes one HTML file about a run, or a comparison of several, and returns its path.

    Args:
        runs: One run or several, each as a path or a `Run`.
        out: By default, report.html in the run's folder, or comparison.html in the current one.
        trust_code: See `load_run`. Without it, untrusted code means no sample predictions.
    """
    from orchestrator.reporting.html.page import write_report

    folders = _open_folders(runs, "report on", trust_code)
    target = folders[0].path / "report.html" if len(folders) == 1 else Path("comparison.html")
    target = locate(out) if out else target
    require_replaceable_page(target, "a report")
    gallery = None
    if len(folders) == 1:
        from orchestrator.inference.gallery import make_gallery

        gallery = make_gallery(folders[0])
    write_report(folders, gallery, target)
    return target


def _open_folders(runs: Runs, verb: str, trust_code: bool = False) -> list[RunFolder]:
    several = [runs] if isinstance(runs, str | os.PathLike | RemotePath | Run) else list(runs)
    if not several:
        raise InputError(f"there are no runs to {verb}; name at least one")
    paths = [path for run in several for path in _runs_in(run)]
    return [open_folder(path, trust_code) for path in paths]


def _runs_in(run: PathOrUrl | Run) -> list[Location]:
    """A sweep stands for all its runs."""
    sweep = SweepFolder(run.path if isinstance(run, Run) else locate(run))
    if not sweep.manifest_file.exists():
        return [sweep.path]
    if not (begun := sweep.begun()):
        raise InputError(f"no run of the sweep {sweep.path} has begun")
    return [folder.path for folder in begun]
