"""Saves a run's checkpoints while it goes on training."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.runs.events import write_events
from orchestrator.runs.files import write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import History
from orchestrator.training.checkpoints import Checkpoint


class Saver:
    """Training never waits for it: a save that has not begun gives way to a newer one."""

    def __init__(self, folder: RunFolder, history: History) -> None:
        self.folder, self.logged = folder, 0
        self.thread, self.lock = ThreadPoolExecutor(max_workers=1), threading.Lock()
        self.newest: Checkpoint | None = None
        # A kill may have come between the checkpoint and the records that follow it.
        self.saves: list[Future[None]] = [self.thread.submit(self._take_up, history)]

    def save(self, checkpoint: Checkpoint) -> None:
        """Raises what went wrong with an earlier save."""
        while self.saves and self.saves[0].done():
            self.saves.pop(0).result()
        with self.lock:
            self.newest = checkpoint
        self.saves.append(self.thread.submit(self._write_newest))

    def close(self) -> None:
        self.thread.shutdown()
        for save in self.saves:
            save.result()

    def _take_up(self, history: History) -> None:
        for file in self.folder.events.glob("events.*"):
            file.unlink()
        self._record(history)

    def _write_newest(self) -> None:
        with self.lock:
            checkpoint, self.newest = self.newest, None
        if checkpoint:
            checkpoint.save(self.folder.checkpoint_file)
            self._record(checkpoint.history)

    def _record(self, history: History) -> None:
        write_record(self.folder.history_file, history)
        write_events(self.folder.events, history.epochs[self.logged :])
        self.logged = len(history.epochs)
