"""The trials of a search, and the state of the search as a whole."""

from typing import Any, Literal

from orchestrator.runs.records.base import Record
from orchestrator.runs.records.training import History


class TrialSummary(Record):
    """A trial as `Run.trials` lists it, with its hyperparameters and its best epoch's accuracy."""

    id: int
    status: Literal["running", "finished", "stopped", "failed", "interrupted"]
    params: dict[str, Any]
    epochs: int = 0
    val_accuracy: float | None = None
    error: str | None = None
    reason: str | None = None


class CheckpointRef(Record):
    """Identifies a checkpoint by its trial and its epoch."""

    trial: int
    epoch: int


class PbtStage(Record):
    """The hyperparameters that PBT gave a model from an epoch on, and the trial that had them."""

    epoch: int
    trial: int
    params: dict[str, Any]


class Trial(Record):
    """The content of trial.json: all that is needed to rank a trial, or to resume it."""

    id: int
    status: Literal["running", "finished", "stopped", "failed"]
    params: dict[str, Any]
    parameters: int | None = None
    """The number of trainable parameters in this trial's network."""
    history: History = History()
    error: str | None = None
    reason: str | None = None
    """Why it was stopped."""
    is_own: bool = False
    """Whether it tries the spec's own values, and so is never stopped."""
    epochs_saved: int = 0
    standings: list[tuple[float, float]] = []
    """What was reported to ASHA: the progress, in the spec's epochs, and the objective."""
    saved: CheckpointRef | None = None
    """The checkpoint that the trial would resume from."""
    lineage: list[PbtStage] = []
    retries: int = 0
    slots: int = 1
    """How many ordinary trials' memory this one needs."""


class SearchState(Record):
    """The content of search.json, which outlasts an interruption."""

    seconds: float = 0
    """The time spent on the search, over all attempts."""
    at_once: int = 1
    ended_by: Literal["time", "target"] | None = None
    last_slots: int | None = None
    """The slots that are still in use, once no more trials will start."""
