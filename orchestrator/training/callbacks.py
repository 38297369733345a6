"""The interface for our own code that watches training, and the callbacks that every run has.

The smaller interface for users is in `user_callbacks.py`.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from orchestrator.data.loader import BatchLoader
from orchestrator.runs.records.training import History, Progress, Scores
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import Location
from orchestrator.tasks.base import RunningMetrics
from orchestrator.training.checkpoints import Checkpoint

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer

_SECONDS_BETWEEN_SAVES = 60
_SECONDS_BETWEEN_PROGRESS = 0.25
_SPEED_SMOOTHING = 0.25
# By then a step has run eagerly, and its graph has been captured.
_STEPS_TO_FULL_MEMORY = 3


class Callback:
    """Hooks that a `Trainer` calls, in this order. One that raises stops the training."""

    def on_epoch_start(self, trainer: "Trainer") -> None:
        """Run before an epoch's first step, or before the first step after a resume."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """Run after each update. This is the hot loop, so it must not wait for the device."""

    def on_metrics(self, trainer: "Trainer", recent: RunningMetrics) -> None:
        """Run after at most 100 steps and after an epoch's last, with those steps' metrics."""

    def on_validation_end(self, trainer: "Trainer", scores: Scores) -> None:
        """Run once an epoch is validated, before it joins `trainer.history`."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """Run once the epoch is in `trainer.history`."""


class ResidentData(Callback):
    """Moves the data to the device once the network has taken the memory that it needs.

    Making one frees the loaders' memory, as a new trainer may need more than the last.
    """

    def __init__(self, train: BatchLoader, validation: BatchLoader) -> None:
        self.train, self.validation, self.steps = train, validation, 0
        train.resident = validation.resident = None

    def on_step_end(self, trainer: "Trainer") -> None:
        self.steps += 1
        if self.steps == _STEPS_TO_FULL_MEMORY:
            self.train.move_to_device()

    def on_epoch_end(self, trainer: "Trainer") -> None:
        if not trainer.is_done:
            self.validation.move_to_device()


class Checkpointer(Callback):
    """Saves a checkpoint after each epoch and each minute, and then calls `on_saved`.

    It writes in a thread, so training never waits: a save that has not begun gives way to a newer
    one. `file_for` names the file, given the number of whole epochs.
    """

    def __init__(
        self,
        file_for: Callable[[int], Location],
        on_saved: Callable[[History], None] = lambda history: None,
    ) -> None:
        self.file_for, self.on_saved, self.saved_at = file_for, on_saved, time.monotonic()
        self.thread, self.lock = ThreadPoolExecutor(max_workers=1), threading.Lock()
        self.newest: Checkpoint | None = None
        self.saves: list[Future[None]] = []

    def on_metrics(self, trainer: "Trainer", recent: RunningMetrics) -> None:
        is_mid_epoch = 0 < trainer.position.steps < trainer.lr_schedule.steps_per_epoch
        if is_mid_epoch and time.monotonic() >= self.saved_at + _SECONDS_BETWEEN_SAVES:
            self.save(trainer)

    def on_epoch_end(self, trainer: "Trainer") -> None:
        self.save(trainer)

    def save(self, trainer: "Trainer") -> None:
        """Start to save the trainer's state, or raise what went wrong with an earlier save."""
        while self.saves and self.saves[0].done():
            self.saves.pop(0).result()
        checkpoint = trainer.checkpoint()
        with self.lock:
            self.newest = checkpoint
        self.saves.append(self.thread.submit(self._write_newest))
        self.saved_at = time.monotonic()

    def wait(self) -> None:
        """Wait until the newest checkpoint is written, and raise what went wrong with any."""
        self.thread.submit(lambda: None).result()
        while self.saves:
            self.saves.pop(0).result()

    def _write_newest(self) -> None:
        with self.lock:
            checkpoint, self.newest = self.newest, None
        if checkpoint:
            checkpoint.save(self.file_for(len(checkpoint.history.epochs)))
            self.on_saved(checkpoint.history)


class ProgressWriter(Callback):
    """Writes how far the epoch is and how fast it goes to a file, which the console follows."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self.epoch = self.images = 0
        self.time = self.speed = 0.0
        # The folder may be far away, so a thread writes to it. A write that fails is not missed.
        self.thread = ThreadPoolExecutor(max_workers=1)
        self.writing: Future[None] | None = None

    def on_step_end(self, trainer: "Trainer") -> None:
        now, epoch, images = time.monotonic(), trainer.epoch, trainer.images_done
        if epoch == self.epoch:
            if now - self.time < _SECONDS_BETWEEN_PROGRESS:
                return
            speed = (images - self.images) / (now - self.time)
            self.speed += (speed - self.speed) * (_SPEED_SMOOTHING if self.speed else 1)
        self.epoch, self.images, self.time = epoch, images, now
        later, in_epoch = trainer.later_work(epoch), trainer.lr_schedule.images
        left = None if later is None else max((1 + later) * in_epoch - images, 0)
        progress = Progress(
            epoch=epoch, images=images, images_per_second=self.speed, images_left=left
        )
        if self.writing is None or self.writing.done():
            self.writing = self.thread.submit(write_record, self.file, progress, durable=False)

    def close(self) -> None:
        """Wait for the last write, and end the thread."""
        self.thread.shutdown()
