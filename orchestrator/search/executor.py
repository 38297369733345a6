"""Defines how trials are executed: requests and results, executors, slots and retries."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from orchestrator.errors import (
    CallbackError,
    WorkerLostError,
    WriteError,
    explain,
    is_out_of_memory,
)
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.run import Deadline
from orchestrator.runs.records.search import CheckpointRef
from orchestrator.runs.records.training import History

_MOST_TRIALS_PER_GPU = 8
_USABLE_MEMORY = 0.9
_HEADROOM = 1.5


class TrialRequest(Record):
    """Asks for one more epoch of a trial. It is repeated for as long as the trial goes on."""

    trial: int
    spec: dict[str, Any]
    fold: int = 1
    """In a search over `data.folds`, the one that the trial has got to."""
    start: CheckpointRef | None
    pause_at: int | None
    """The epoch after which it saves, and gives way to another trial."""
    rungs: list[int]
    """The epochs after which ASHA judges it."""
    slots: int
    device_fraction: float
    attempt: int
    """It makes a retry differ from the request that failed, so the trial is set up anew."""
    deadline: Deadline | None = None


class TrialResult(Record):
    """What came of a request. Only the outcome `aborted` ends the whole search."""

    outcome: Literal["running", "paused", "finished", "failed", "no_memory", "lost", "aborted"]
    history: History | None = None
    rung_objective: float | None = None
    """At a rung, the objective that the trial could expect if its learning rate decayed now."""
    saved: CheckpointRef | None = None
    error: str | None = None

    @classmethod
    def of_failure(cls, error: BaseException) -> "TrialResult":
        """Describe an error that an executor raised."""
        if isinstance(error, WriteError | CallbackError):
            return cls(outcome="aborted", error=str(error))
        if isinstance(error, WorkerLostError):
            return cls(outcome="lost", error=str(error))
        outcome = "no_memory" if is_out_of_memory(error) else "failed"
        return cls.model_validate({"outcome": outcome, "error": explain(error)})


class TrialExecutor(Protocol):
    """Trains one trial after another. `TrialRunner` does so here, and `WorkerGroup` on workers."""

    @property
    def is_broken(self) -> bool:
        """Whether an earlier failure has left this process unable to train."""

    def step(self, request: TrialRequest) -> TrialResult:
        """Train one epoch. A request that differs from the last one starts or resumes a trial."""


class RetryPolicy:
    """Decides whether a run or a trial is restarted after it has lost a worker.

    Ray's own `max_failures` is not used, because it would also repeat a mistake in a user's model.
    """

    def __init__(self, most_losses: int) -> None:
        self.most_losses, self.losses = most_losses, Counter[Hashable]()

    def allows_retry(self, checkpoint: Hashable) -> bool:
        """Count a loss, and refuse once too many have come with no new checkpoint between."""
        self.losses[checkpoint] += 1
        return self.losses[checkpoint] < self.most_losses


@dataclass(frozen=True)
class SlotPool:
    """The slots that trials run in. A trial that needs more memory takes several of one device."""

    devices: int
    """The number of GPUs, machines or worker groups."""
    slots_per_device: int
    memory: int
    """The bytes of one device."""

    @property
    def slots(self) -> int:
        """The number of slots on all devices together."""
        return self.devices * self.slots_per_device

    def slots_for(self, needed_bytes: int) -> int:
        """Return the slots that a trial needs for its memory, up to a whole device."""
        slots = 1
        while slots < self.slots_per_device and needed_bytes > self.memory * self.fraction(slots):
            slots = self.more_than(slots)
        return slots

    def more_than(self, slots: int) -> int:
        """Double a trial's slots, up to a whole device."""
        return min(2 * slots, self.slots_per_device)

    def fraction(self, slots: int) -> float:
        """Return the fraction of a device that so many slots are."""
        return slots / self.slots_per_device


def trials_per_gpu(busy_fraction: float, trial_bytes: int, gpu_bytes: int, cores: int) -> int:
    """Return how many trials to put on a GPU. They take turns, so they gain only its idle time."""
    by_time = round(1 / max(busy_fraction, 1 / _MOST_TRIALS_PER_GPU) + 0.35)
    by_memory = int(gpu_bytes * _USABLE_MEMORY / (trial_bytes * _HEADROOM))
    return max(1, min(by_time, by_memory, cores))
