"""Epochs as TensorBoard's events."""

import time
from collections.abc import Sequence

from orchestrator.locations import Location
from orchestrator.runs.files import replacing
from orchestrator.runs.records import Epoch

_TAGS = {
    "loss/train": "train_loss",
    "loss/validation": "val_loss",
    "accuracy/train": "train_accuracy",
    "accuracy/validation": "val_accuracy",
    "balanced_accuracy/validation": "val_balanced_accuracy",
    "rate": "lr",
    "seconds": "seconds",
}


def write_events(folder: Location, epochs: Sequence[Epoch]) -> None:
    """In a file of their own, as S3 cannot append. TensorBoard reads the files in order."""
    if not epochs:
        return
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    ended = time.time() - sum(epoch.seconds for epoch in epochs)
    with replacing(folder / f"events.out.tfevents.{epochs[0].epoch:010}", durable=False) as draft:
        writer = RecordWriter(draft.open("wb"))
        for epoch in epochs:
            values = [
                {"tag": tag, "simple_value": getattr(epoch, key)} for tag, key in _TAGS.items()
            ]
            ended += epoch.seconds
            event = Event(wall_time=ended, step=epoch.epoch, summary={"value": values})
            writer.write(event.SerializeToString())
        writer.close()
