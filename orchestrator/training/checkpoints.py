"""All that a run needs to go on, in one file, so that a save is whole or absent."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.training import History
from orchestrator.storage.files import replacing
from orchestrator.storage.locations import Location, on_disk
from orchestrator.training.step import RunningMetrics

Tensors = dict[str, Tensor]
_CHECKSUM = "crc32"


class Position(Record):
    """How far into the epoch after its history a run is."""

    steps: int = 0
    tally: RunningMetrics = RunningMetrics()
    seconds: float = 0


@dataclass(frozen=True)
class Checkpoint:
    history: History
    weights: Tensors
    best_weights: Tensors
    optimizer: Tensors
    position: Position

    def save(self, path: Location) -> None:
        parts = {"weights": self.weights, "optimizer": self.optimizer}
        if self.best_weights is not self.weights:
            parts["best"] = self.best_weights
        tensors = {
            f"{part}/{name}": each for part, named in parts.items() for name, each in named.items()
        }
        write_tensors(
            path,
            tensors,
            {
                "history": self.history.model_dump_json(),
                "position": self.position.model_dump_json(),
            },
        )

    @classmethod
    def load(cls, path: Location) -> "Checkpoint":
        tensors, metadata = read_tensors(path)
        if "history" not in metadata:
            raise InputError(f"{path} is not a checkpoint")
        parts: dict[str, Tensors] = {"weights": {}, "optimizer": {}, "best": {}}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        history = History.model_validate_json(metadata["history"])
        position = Position.model_validate_json(metadata.get("position", "{}"))
        best = parts["best"] or parts["weights"]
        return cls(history, parts["weights"], best, parts["optimizer"], position)


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Copies that training will not touch. They are on the CPU, as the thread that saves them
    must not use the GPU while a graph is captured."""
    return {
        name: each.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, each in tensors.items()
    }


def write_tensors(path: Location, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as draft:
        try:
            save_file(dict(tensors), draft, {**metadata, _CHECKSUM: _checksum(tensors)})
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        # safetensors makes its files private, whatever the user's umask says.
        if draft.parent == path.parent:
            draft.chmod(draft.parent.stat().st_mode & 0o666)


def read_tensors(path: Location) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the file's metadata."""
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
    """safetensors checks only a file's length."""
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
