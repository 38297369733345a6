"""Tells the run folder, a few times a second, how far the epoch has got."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.locations import Location
from orchestrator.runs.files import write_record
from orchestrator.runs.records.training import Progress

_INTERVAL_SECONDS = 0.25
_SMOOTHING = 0.25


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
