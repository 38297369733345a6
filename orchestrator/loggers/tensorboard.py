"""Epochs as TensorBoard's events."""

import time
from collections.abc import Sequence

from orchestrator.runs.records.training import Epoch
from orchestrator.storage.files import replacing
from orchestrator.storage.locations import Location

_ALL_BITS = 0xFFFFFFFF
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

    records: list[bytes] = []
    ended = time.time() - sum(epoch.seconds for epoch in epochs)
    for epoch in epochs:
        values = [{"tag": tag, "simple_value": getattr(epoch, key)} for tag, key in _TAGS.items()]
        ended += epoch.seconds
        event = Event(wall_time=ended, step=epoch.epoch, summary={"value": values})
        content = event.SerializeToString()
        records += map(_with_checksum, (len(content).to_bytes(8, "little"), content))
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"events.out.tfevents.{epochs[0].epoch:010}", durable=False) as draft:
        draft.write_bytes(b"".join(records))


def _with_checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C. TensorBoard's own writer is slow to import."""
    crc = _ALL_BITS
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= _ALL_BITS
    return data + ((crc >> 15 | crc << 17) + 0xA282EAD8 & _ALL_BITS).to_bytes(4, "little")
