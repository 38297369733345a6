"""Defines what a tracker is told about a run, and the interface that tells it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from orchestrator.runs.records.training import Epoch


@dataclass(frozen=True)
class Group:
    """A sweep or a search, under which a tracker shows its members or its trials."""

    key: str
    name: str


@dataclass(frozen=True)
class TrackedRun:
    """A plain run, a search or one trial, each of which is one run in a tracker."""

    key: str
    """It is the same in every attempt, so that a resumed run finds its tracker run again."""
    name: str
    kind: Literal["run", "search", "trial"]
    started: datetime
    spec: dict[str, Any]
    group: Group | None


@dataclass(frozen=True)
class Ending:
    """How a run or a trial ended."""

    status: Literal["finished", "stopped", "failed", "interrupted"]
    reason: str | None
    scores: dict[str, float]
    step: int
    """The number of its epochs or, for a search, of its trials."""


class Tracker(ABC):
    """A client of one tracker. Any method may raise, and is then called again later."""

    destination: str
    """Names the server and the experiment or project. It must hold no credentials."""

    @abstractmethod
    def open(self, run: TrackedRun) -> int | None:
        """Creates or continues a tracker run, and returns its last epoch if the tracker knows."""

    @abstractmethod
    def log(self, run: TrackedRun, epochs: list[Epoch], first: int) -> None:
        """Adds the epochs from the index `first` on to the curves of an open run."""

    @abstractmethod
    def close(self, run: TrackedRun, ending: Ending, model: Path | None) -> None:
        """Sends the scores, the folder `model` and the status, and waits until they are stored."""


def curve_values(epoch: Epoch) -> dict[str, float]:
    """Returns an epoch's points on the curves, under the names that `Run.history` has."""
    values = epoch.model_dump(exclude={"epoch", "images", "val_metrics", "val_standard_error"})
    values |= {f"val_{metric}": value for metric, value in epoch.val_metrics.items()}
    return {name: value for name, value in values.items() if value is not None}
