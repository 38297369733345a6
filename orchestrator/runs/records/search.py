"""The trials of a search, and the state of the search as a whole."""

from typing import Any, Literal

from orchestrator.runs.records.base import Record
from orchestrator.runs.records.training import History


class TrialSummary(Record):
    id: int
    status: Literal["running", "finished", "stopped", "failed", "interrupted"]
    params: dict[str, Any]
    epochs: int = 0
    val_accuracy: float | None = None
    error: str | None = None
    reason: str | None = None


class Saved(Record):
    """Names a trial's checkpoint."""

    trial: int
    epoch: int


class Stage(Record):
    """In population-based training, the values that a line of weights took on at an epoch."""

    epoch: int
    trial: int
    params: dict[str, Any]


class Trial(Record):
    id: int
    status: Literal["running", "finished", "stopped", "failed"]
    params: dict[str, Any]
    parameters: int | None = None
    """Trainable ones, in this trial's network."""
    history: History = History()
    error: str | None = None
    reason: str | None = None
    """Why it was stopped."""
    is_own: bool = False
    """Whether it tries the spec's own values, and so is never stopped."""
    epochs_saved: int = 0
    standings: list[tuple[float, float]] = []
    """What ASHA was told: the place in the schedule, in the spec's epochs, and the merit."""
    saved: Saved | None = None
    """The checkpoint that it would go on from."""
    lineage: list[Stage] = []
    retries: int = 0
    slots: int = 1
    """The room that it needs, in trials that could run in its place."""


class SearchState(Record):
    seconds: float = 0
    """Spent on the search, over all attempts."""
    at_once: int = 1
    ended_by: Literal["time", "target"] | None = None
    last_slots: int | None = None
    """Those still in use, once no more trials will start."""
