"""Reads and writes checkpoints and weights, as safetensors files with a checksum."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from orchestrator.devices.base import Device
from orchestrator.errors import InputError
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.training import History
from orchestrator.storage.files import atomic_write
from orchestrator.storage.locations import Location, on_disk
from orchestrator.tasks.base import RunningMetrics

Tensors = Mapping[str, Tensor]
_CHECKSUM = "crc32"


class EpochPosition(Record):
    """How far a run is into the epoch that follows its history."""

    steps: int = 0
    tally: RunningMetrics = RunningMetrics()
    """The metrics of those steps, under the name that stored checkpoints have."""
    seconds: float = 0


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on. It is one file, so that a save is whole or absent."""

    history: History
    weights: Tensors
    best_weights: Tensors
    optimizer: Tensors
    position: EpochPosition

    def save(self, path: Location) -> None:
        """Write the checkpoint, with the best weights only if they are not the latest."""
        parts = {"weights": self.weights, "optimizer": self.optimizer}
        if self.best_weights is not self.weights:
            parts["best"] = self.best_weights
        tensors = {
            f"{part}/{name}": each for part, named in parts.items() for name, each in named.items()
        }
        history, position = self.history.model_dump_json(), self.position.model_dump_json()
        write_tensors(path, tensors, {"history": history, "position": position})

    @classmethod
    def load(cls, path: Location) -> "Checkpoint":
        """Read a checkpoint, or raise `InputError` if it is damaged."""
        tensors, metadata = read_tensors(path)
        if "history" not in metadata:
            raise InputError(f"{path} is not a checkpoint")
        parts: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}, "best": {}}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        history = History.model_validate_json(metadata["history"])
        position = EpochPosition.model_validate_json(metadata.get("position", "{}"))
        best = parts["best"] or parts["weights"]
        return cls(history, parts["weights"], best, parts["optimizer"], position)


class Snapshot(Tensors):
    """A copy of tensors on the CPU. Training goes on while it is made, and its first reader waits.

    The saving thread could not copy them itself, as training changes them in place.
    """

    def __init__(self, tensors: Tensors, device: Device) -> None:
        layout = torch.contiguous_format
        self._copies = {
            name: each.detach().to("cpu", copy=True, non_blocking=True, memory_format=layout)
            for name, each in tensors.items()
        }
        self._wait_for_copies = device.queued_work()

    def __getitem__(self, name: str) -> Tensor:
        self._wait_for_copies()
        return self._copies[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._copies)

    def __len__(self) -> int:
        return len(self._copies)


def write_tensors(
    path: Location, tensors: Mapping[str, Tensor], metadata: dict[str, str], *, durable: bool = True
) -> None:
    """Write a safetensors file atomically, and add a checksum to its metadata."""
    with atomic_write(path, durable=durable) as draft:
        try:
            save_file(dict(tensors), draft, {**metadata, _CHECKSUM: _checksum(tensors)})
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        # safetensors makes its files private, whatever the user's umask says.
        if draft.parent == path.parent:
            draft.chmod(draft.parent.stat().st_mode & 0o666)


def read_tensors(path: Location) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors and metadata, or raise `InputError` if it is damaged."""
    try:
        with on_disk(path) as local, safe_open(local, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or missing: {error}") from None
    if _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors):
        raise InputError(f"{path} is damaged: its values do not match their checksum")
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return a CRC of the values, since safetensors checks only a file's length."""
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
