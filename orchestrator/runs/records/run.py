"""The records of a whole run: its manifest, its model card and its result."""

from datetime import datetime
from typing import Literal

from orchestrator.runs.records.base import Record
from orchestrator.runs.records.data import DataSummary, TargetScaling
from orchestrator.runs.records.search import AutoPlan, TrialSummary
from orchestrator.runs.records.training import Calibration, Epoch, Finding, Scores, Threshold
from orchestrator.spec.data import Resize, Scaling, TaskName, WrittenView
from orchestrator.spec.model import ModelSpec, Shape
from orchestrator.spec.train import Metric, Precision

FORMAT = 1

Status = Literal["running", "finished", "failed", "interrupted"]


class LayerRow(Record):
    """One row of the layer table, with its nesting `depth` and the `shape` of its output."""

    name: str
    detail: str
    depth: int
    shape: Shape
    parameters: int


class Estimate(Record):
    """How long a run would take on this machine. Only `check` works it out."""

    seconds: float
    is_measured: bool
    """Whether it comes from timing the hardware, and not from counting operations."""


class RunPlan(Record):
    """The data and the network that a spec resolves to. `check` returns it."""

    name: str
    data: DataSummary
    layers: list[LayerRow]
    """This is empty under `model: auto`, which has yet to choose the network."""
    parameters: int
    auto: AutoPlan | None = None
    estimate: Estimate | None = None


class Placement(Record):
    """Where an attempt trains: what runs it, on which devices, and with how many workers."""

    runner: Literal["process", "ray_train", "ray_tune", "ray_tasks"]
    """Only a sweep as a whole has the last, under which each task is one of its runs."""
    device: Literal["cpu", "cuda"]
    hardware: str
    precision: Precision
    workers: int
    """The number of data-parallel workers or, in a search, of trials that train at once."""
    trial_workers: int = 1
    least_workers: int | None = None
    """For an elastic run, the fewest workers that it goes on with."""
    nodes: int = 1
    is_cluster: bool = False
    advice: str | None = None
    threads: int
    memory: int
    """The memory of one machine or one GPU, in bytes."""

    @property
    def processes(self) -> int:
        """The number of workers in all."""
        return self.workers * self.trial_workers

    @property
    def world_size(self) -> int:
        """The number of workers that train one model together."""
        return self.trial_workers if self.runner == "ray_tune" else self.workers


class Deadline(Record):
    """The Unix `time` by which a model is to be trained and stored, and to have scored so many."""

    time: float
    images_to_score: int = 0
    fraction: float = 1
    """How much of the time until then this training may take, as others are to follow it."""
    is_final: bool = False
    """Whether this process goes on to test this very model, unless there is time to train more."""


class Attempt(Record):
    """One `submit` or `resume`."""

    started: datetime
    placement: Placement
    versions: dict[str, str]
    deadline: Deadline | None = None
    """When the command is to end, under `train.time`."""
    restarts: int = 0
    """How often a worker was lost, and training went on from the checkpoint."""


class ScheduleSpan(Record):
    """The epochs that one learning-rate schedule covers. An empty span ends a run where it is."""

    first_epoch: int
    last_epoch: int


class SweepMembership(Record):
    """Names the sweep that a run is part of."""

    id: str
    name: str


class Manifest(Record):
    """The content of run.json: the run's plan, its attempts and its schedules."""

    format: int = FORMAT
    outline: RunPlan
    attempts: list[Attempt]
    schedules: list[ScheduleSpan]
    published_data: str | None = None
    """Where a cluster's nodes find the decoded data."""
    earlier_test_scores: int = 0
    """How often the test set was scored before the run was last extended."""
    sweep: SweepMembership | None = None

    @property
    def placement(self) -> Placement:
        """The placement of the latest attempt."""
        return self.attempts[-1].placement


class Notice(Record):
    """A message for the console, such as that the run waits for nodes or has lost a worker."""

    text: str = ""


class EnsembleMember(Record):
    """One network of a stored model, which has several if it is an ensemble."""

    model: ModelSpec
    scaling: Scaling
    fold: int | None = None
    """Under `data.folds`, the fold that this network did not train on."""


class ModelCard(Record):
    """The content of model.json, which with the weights is enough to rebuild the model."""

    format: int = FORMAT
    task: TaskName = "multiclass"
    shape: Shape
    classes: list[str]
    thresholds: list[float] | None = None
    """For each tag, the probability from which an image gets it."""
    calibration: Calibration | None = None
    operating_point: Threshold | None = None
    target_scaling: TargetScaling | None = None
    mean: list[float]
    std: list[float]
    test_augment: list[WrittenView]
    resize: Resize = "stretch"
    members: list[EnsembleMember]
    """The networks whose outputs are averaged. Their weights are named after their index here."""


class ValidationMistakes(Record):
    """The content of mistakes.json, by which `compare` pairs two runs image by image."""

    positions: list[int]
    """Among the validation images, those that the stored model gives a wrong class."""


class Result(Record):
    """How a run ended, or where it stands. It is `Run.result`, and the content of result.json.

    `validation` holds the scores of `best_epoch`, which was chosen by `metric`. `test` is None
    until the run has finished, and stays so if the spec's `data.test` is false.
    """

    format: int = FORMAT
    name: str
    status: Status
    error: str | None = None
    notes: list[str] = []
    diagnosis: list[Finding] = []
    started: datetime
    seconds: float | None = None
    """The wall time of the last attempt."""
    task: TaskName = "multiclass"
    metric: Metric
    parameters: int
    classes: list[str]
    best_epoch: int | None
    validation: Scores | None
    test: Scores | None = None
    history: list[Epoch]
    best_trial: int | None = None
    members: list[int] | None = None
    """The trials that make up an ensemble."""
    trials: list[TrialSummary] | None = None
    epochs_saved: int | None = None
    """The epochs that a search's trials did not train, because they were stopped early."""
    importances: dict[str, float] | None = None
    """How much each hyperparameter set the best trials apart, as a fraction of the whole."""
