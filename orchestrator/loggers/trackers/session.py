"""Mirrors a run folder to its spec's trackers during a block, and notes what they have missed."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.background import repeating
from orchestrator.errors import InputError, WriteError
from orchestrator.loggers.trackers.sender_client import SenderClient
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.storage.files import write_record
from orchestrator.storage.locks import writer_lock

MOST_SECONDS_AFTER_A_RUN = 30
_SECONDS_BETWEEN_LOOKS = 2
_TITLES = {"mlflow": "MLflow", "wandb": "Weights & Biases"}
_NOTE_END = "`resume` sends what is missing."

_lock = threading.Lock()
_senders: dict[str, SenderClient] = {}
_users: Counter[str] = Counter()


@dataclass
class Mirror:
    """After the block of `mirroring`, it has a note for each tracker that lacks part of the run."""

    notes: list[str] = field(default_factory=list)

    def noted(self, result: Result) -> Result:
        """Returns the result with these notes, in place of any earlier ones about trackers."""
        others = [note for note in result.notes if not note.endswith(_NOTE_END)]
        return result.model_copy(update={"notes": [*others, *self.notes]})


@contextmanager
def mirroring(folder: RunFolder, most_seconds: float | None = None) -> Iterator[Mirror]:
    """Sends a run to its trackers while any process trains it. It never raises for a tracker.

    The folder must have its spec and its manifest. The run's result is to be written inside the
    block, or else the trackers are told that it was interrupted. Leaving the block waits for the
    rest to be sent, and stores the notes in result.json. Any number of folders may be mirrored at
    once, from any threads; they share one process for each tracker.
    """
    mirror = Mirror()
    path = str(folder.path.absolute() if isinstance(folder.path, Path) else folder.path)
    with ExitStack() as stack:
        senders: dict[str, SenderClient] = {
            each.kind: stack.enter_context(_shared(each.kind)) for each in folder.spec.loggers
        }
        for sender in senders.values():
            sender.request(path)
        try:
            yield mirror
        finally:
            if senders:
                mirror.notes = _finish(senders, path, most_seconds or MOST_SECONDS_AFTER_A_RUN)
                _store_notes(folder, mirror)


@contextmanager
def mirroring_all(folders: Sequence[RunFolder]) -> Iterator[None]:
    """Mirrors each of a sweep's runs from the moment that it has begun, to the end of the block."""
    stacks: dict[RunFolder, ExitStack] = {}

    def take_up_new_runs() -> None:
        for folder in folders:
            # A damaged run is reported by whoever trains it.
            with suppress(OSError, InputError):
                if folder not in stacks and folder.manifest_file.exists():
                    stacks[folder] = ExitStack()
                    stacks[folder].enter_context(mirroring(folder))

    try:
        with repeating(take_up_new_runs, _SECONDS_BETWEEN_LOOKS):
            yield
    finally:
        take_up_new_runs()
        # They wait at the same time, so that a tracker that hangs is waited for only once.
        with ThreadPoolExecutor(len(folders)) as threads:
            list(threads.map(ExitStack.close, stacks.values()))


def catch_up(folder: RunFolder, result: Result) -> Result:
    """Sends the trackers of a finished run what they lack, however long that takes."""
    if not folder.spec.loggers:
        return result
    with writer_lock(folder.path), mirroring(folder, math.inf) as mirror:
        pass
    return mirror.noted(result)


def _finish(senders: dict[str, SenderClient], path: str, most_seconds: float) -> list[str]:
    until = time.monotonic() + most_seconds
    problems: dict[str, str | None] = dict.fromkeys(senders, "sending was interrupted")
    for sender in senders.values():
        sender.request(path, is_last=True)
    with suppress(KeyboardInterrupt):  # The run has its result, so only the waiting is cut short.
        for kind, sender in senders.items():
            problems[kind] = sender.wait(path, until)
    return [
        f"{_TITLES[kind]} does not have all of this run: {problem}. {_NOTE_END}"
        for kind, problem in problems.items()
        if problem
    ]


def _store_notes(folder: RunFolder, mirror: Mirror) -> None:
    with suppress(OSError, WriteError):
        if (stored := folder.stored_result()) and mirror.noted(stored).notes != stored.notes:
            write_record(folder.result_file, mirror.noted(stored))


@contextmanager
def _shared(kind: str) -> Iterator[SenderClient]:
    """Yields this process's sender for a tracker. Its last user ends it."""
    with _lock:
        if kind not in _senders:
            _senders[kind] = SenderClient(kind)
        _users[kind] += 1
    try:
        yield _senders[kind]
    finally:
        with _lock:
            _users[kind] -= 1
            if not _users[kind]:
                _senders.pop(kind).close()
