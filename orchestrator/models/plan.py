"""A model resolved against the data: all that is known of it before it is trained."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.runs.records.base import Shape
from orchestrator.runs.records.run import LayerRow
from orchestrator.spec.model import BatchNorm, Conv, ModelSpec, Primitive, Residual, Weighted


@dataclass(frozen=True)
class Node:
    """One operation of the network."""

    name: str
    """Its weights are stored under this name, so the naming is part of the run format."""
    path: str
    """Where the spec asks for it."""
    layer: Primitive | Residual
    input: Shape
    output: Shape
    branch: list["Node"] = field(default_factory=list)
    shortcut: list["Node"] = field(default_factory=list)

    @property
    def fan_in(self) -> int:
        return self.input[0] * (self.layer.kernel**2 if isinstance(self.layer, Conv) else 1)

    @property
    def parameters(self) -> int:
        if isinstance(self.layer, Weighted):
            return (self.fan_in + self.layer.bias) * self.output[0]
        return 2 * self.output[0] if isinstance(self.layer, BatchNorm) else 0

    @property
    def multiply_adds(self) -> int:
        return self.fan_in * math.prod(self.output) if isinstance(self.layer, Weighted) else 0


class Norm(NamedTuple):
    path: str
    is_flat: bool
    """Whether it has one value a channel, and so needs several images."""


@dataclass(frozen=True)
class ModelPlan:
    """A network that ends in one logit a class. Its sizes are for one image's forward pass."""

    model: ModelSpec
    shape: Shape
    classes: int
    nodes: list[Node] = field(default_factory=list)
    """Only for a list of layers."""
    rows: list[LayerRow] = field(default_factory=list)
    parameters: int = 0
    multiply_adds: int = 0
    operations: int = 0
    values: int = 0
    """The outputs of all operations."""
    widest: int = 0
    """The most values between two operations."""
    norms: list[Norm] = field(default_factory=list)
    pretraining: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and deviation of the pixels that its weights were trained on."""
    is_channels_last: bool = True
    heads: list[str] = field(default_factory=list)
    """For a backbone or a module, the names of the layers that give the class scores."""

    def walk(self) -> Iterator[Node]:
        return walk(self.nodes)


def walk(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from walk(node.branch + node.shortcut)
