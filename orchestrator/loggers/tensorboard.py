"""Writes a run's epochs as TensorBoard event files."""

import time
from collections.abc import Sequence

import google_crc32c

from orchestrator.loggers.base import Logger
from orchestrator.runs.records.training import Epoch, History
from orchestrator.storage.files import atomic_write
from orchestrator.storage.locations import Location

_TAGS = {
    "loss/train": "train_loss",
    "loss/validation": "val_loss",
    "accuracy/train": "train_accuracy",
    "accuracy/validation": "val_accuracy",
    "balanced_accuracy/validation": "val_balanced_accuracy",
    "rate": "lr",
    "seconds": "seconds",
}


class TensorBoardLogger(Logger):
    """Writes TensorBoard's event files, with a subfolder for each trial."""

    def log(self, epochs: Sequence[Epoch], history: History) -> None:
        events = self.folder.tensorboard_dir
        if self.trial is not None:
            events /= f"trial-{self.trial:04}"
        elif len(epochs) == len(history.epochs):
            # These are all the epochs, so the files of an earlier attempt would repeat them.
            for file in events.glob("events.*"):
                file.unlink()
        _write_events(events, epochs)


def _write_events(folder: Location, epochs: Sequence[Epoch]) -> None:
    """Writes the epochs to a new file, since S3 cannot append. TensorBoard reads them in order."""
    if not epochs:
        return
    from tensorboard.compat.proto.event_pb2 import Event  # Late, for start-up time.

    records: list[bytes] = []
    ended = time.time() - sum(epoch.seconds for epoch in epochs)
    for epoch in epochs:
        scalars = {tag: getattr(epoch, key) for tag, key in _TAGS.items()}
        scalars |= {f"{metric}/validation": value for metric, value in epoch.val_metrics.items()}
        values = [{"tag": tag, "simple_value": x} for tag, x in scalars.items() if x is not None]
        ended += epoch.seconds
        event = Event(wall_time=ended, step=epoch.epoch, summary={"value": values})
        content = event.SerializeToString()
        records += map(_with_checksum, (len(content).to_bytes(8, "little"), content))
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(
        folder / f"events.out.tfevents.{epochs[0].epoch:010}", durable=False
    ) as draft:
        draft.write_bytes(b"".join(records))


def _with_checksum(data: bytes) -> bytes:
    # This is TFRecord's masked CRC. TensorBoard's own writer would take 0.3 s to import.
    crc: int = google_crc32c.value(data)
    return data + ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")
