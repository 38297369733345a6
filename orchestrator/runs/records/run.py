"""The records of a whole run: its manifest, its model card and its result."""

from datetime import datetime
from typing import Literal

from orchestrator.runs.records.base import Record, Shape
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.diagnosis import Finding
from orchestrator.runs.records.search import TrialSummary
from orchestrator.runs.records.training import Epoch, Scores
from orchestrator.spec.data import Resize, Scaling, WrittenView
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.train import Metric, Precision

FORMAT = 1

Status = Literal["running", "finished", "failed", "interrupted"]


class LayerRow(Record):
    name: str
    detail: str
    depth: int
    shape: Shape
    parameters: int


class RunPlan(Record):
    """What a spec comes to, known before any training."""

    name: str
    data: DataSummary
    layers: list[LayerRow]
    parameters: int


class Placement(Record):
    runner: Literal["process", "ray_train", "ray_tune"]
    device: Literal["cpu", "cuda"]
    hardware: str
    precision: Precision
    workers: int
    """What trains at once: the workers of one run, or the trials of a search."""
    trial_workers: int = 1
    least_workers: int | None = None
    """For an elastic run, the fewest that it goes on with."""
    nodes: int = 1
    is_cluster: bool = False
    advice: str | None = None
    threads: int
    memory: int
    """Bytes, of one machine or one GPU."""

    @property
    def team(self) -> int:
        """The workers of one model."""
        return self.trial_workers if self.runner == "ray_tune" else self.workers


class Attempt(Record):
    """One `submit` or `resume`."""

    started: datetime
    placement: Placement
    versions: dict[str, str]
    restarts: int = 0
    """How often a worker was lost, and training went on from the checkpoint."""


class Span(Record):
    """The epochs that one learning-rate schedule covers. An empty span ends a run where it is."""

    first_epoch: int
    last_epoch: int


class Manifest(Record):
    format: int = FORMAT
    outline: RunPlan
    attempts: list[Attempt]
    schedules: list[Span]
    published_data: str | None = None
    """Where a cluster's nodes find the decoded data."""
    earlier_test_scores: int = 0
    """How often the test set was scored before the run was last extended."""

    @property
    def placement(self) -> Placement:
        """That of the latest attempt."""
        return self.attempts[-1].placement


class Notice(Record):
    """What a run is waiting for, or has just got over."""

    text: str = ""


class Member(Record):
    model: ModelSpec
    scaling: Scaling


class ModelCard(Record):
    """With the weights, all that is needed to rebuild and use the model."""

    format: int = FORMAT
    shape: Shape
    classes: list[str]
    mean: list[float]
    std: list[float]
    test_augment: list[WrittenView]
    resize: Resize = "stretch"
    members: list[Member]
    """The networks whose answers are averaged. Weights are named after their place here."""


class Result(Record):
    format: int = FORMAT
    name: str
    status: Status
    error: str | None = None
    notes: list[str] = []
    diagnosis: list[Finding] = []
    started: datetime
    seconds: float | None = None
    """The wall time of the last attempt."""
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
    """What a search's trials did not train, as they were stopped early."""
    importances: dict[str, float] | None = None
    """Each searched path's share in setting the best trials apart."""
