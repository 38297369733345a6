"""Saves a run's checkpoints while it goes on training."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.loggers.tensorboard import write_events
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import History, Progress
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import Location
from orchestrator.training.checkpoints import Checkpoint

_INTERVAL_SECONDS = 0.25
_SMOOTHING = 0.25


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


class ProgressWriter:
    def __init__(self, file: Location) -> None:
        self.file = file
        self.epoch = self.images = 0
        self.time = self.speed = 0.0
        # In a thread, as the folder may be far away. A write that fails is not missed.
        self.writer = ThreadPoolExecutor(max_workers=1)
        self.writing: Future[None] | None = None

    def __call__(self, epoch: int, images: int) -> None:
        now = time.monotonic()
        if epoch == self.epoch:
            if now - self.time < _INTERVAL_SECONDS:
                return
            speed = (images - self.images) / (now - self.time)
            self.speed += (speed - self.speed) * (_SMOOTHING if self.speed else 1)
        self.epoch, self.images, self.time = epoch, images, now
        progress = Progress(epoch=epoch, images=images, images_per_second=self.speed)
        if self.writing is None or self.writing.done():
            self.writing = self.writer.submit(write_record, self.file, progress, durable=False)

    def close(self) -> None:
        self.writer.shutdown()
