"""All that a run needs to go on, in one file, so that a save is whole or absent."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.locations import Location
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.training import History
from orchestrator.training.step import Tally
from orchestrator.training.tensors import read_tensors, write_tensors

Tensors = dict[str, Tensor]


class Position(Record):
    """How far into the epoch after its history a run is."""

    steps: int = 0
    tally: Tally = Tally()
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
