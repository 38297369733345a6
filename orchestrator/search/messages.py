"""What a search's driver and its workers tell each other."""

from typing import Any, Literal

from orchestrator.errors import WorkerLostError, WriteError, explain, is_out_of_memory
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.search import Saved
from orchestrator.runs.records.training import History


class TrialRequest(Record):
    """Train this trial for one more epoch. It is repeated for as long as the trial goes on."""

    trial: int
    spec: dict[str, Any]
    start: Saved | None
    pause_at: int | None
    """The epoch after which it saves, and gives way to another trial."""
    rungs: list[int]
    """The epochs after which ASHA judges it."""
    slots: int
    device_share: float
    attempt: int
    """So that a retry is another order, and starts afresh."""


class TrialResult(Record):
    outcome: Literal["going", "paused", "finished", "failed", "no_memory", "lost", "aborted"]
    history: History | None = None
    outlook: float | None = None
    """At a rung, the merit that it could expect if its rate decayed now."""
    saved: Saved | None = None
    error: str | None = None

    @classmethod
    def of_failure(cls, error: BaseException) -> "TrialResult":
        if isinstance(error, WriteError):
            return cls(outcome="aborted", error=str(error))
        if isinstance(error, WorkerLostError):
            return cls(outcome="lost", error=str(error))
        outcome = "no_memory" if is_out_of_memory(error) else "failed"
        return cls.model_validate({"outcome": outcome, "error": explain(error)})
