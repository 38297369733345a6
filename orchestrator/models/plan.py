"""Works out a model's shapes and sizes for the data, before anything is trained.

For a list of layers that is arithmetic. A backbone or a custom module has to be run, which needs
PyTorch, so `tracing` is imported only then.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.errors import InputError, SpecError
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.run import LayerRow
from orchestrator.spec import model as spec
from orchestrator.spec.model import Shape

MAX_LAYERS = 2_000
MAX_PARAMETERS = 2_000_000_000
MAX_VALUES_PER_IMAGE = 1_000_000_000
_MOST_BAND_GROUPS = 6

PixelStatistics = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Node:
    """One operation of a network that is a list of layers. It becomes one `nn.Module`."""

    name: str
    """Its weights are stored under this name, so the naming is part of the run format."""
    path: str
    """The dotted path of the layer in the spec, for error messages."""
    layer: spec.Layer
    input: Shape
    output: Shape
    branch: list["Node"] = field(default_factory=list)
    shortcut: list["Node"] = field(default_factory=list)

    @property
    def parameters(self) -> int:
        """Counts its own parameters, without those of a residual block's branch and shortcut."""
        return self.layer.parameter_count(self.input, self.output)


class BatchNormUse(NamedTuple):
    """A batch norm in the network. A flat one has one value a channel, so it needs two images."""

    path: str
    is_flat: bool


@dataclass(frozen=True)
class ModelPlan:
    """All that is known of a network before it is built. Sizes are for one image's forward pass."""

    model: spec.ModelSpec
    shape: Shape
    classes: int
    nodes: list[Node] = field(default_factory=list)
    """This is empty for a backbone or a custom module."""
    rows: list[LayerRow] = field(default_factory=list)
    parameters: int = 0
    multiply_adds: int = 0
    operations: int = 0
    values: int = 0
    """The number of values that all operations give together."""
    widest: int = 0
    """The most values between two operations."""
    norms: list[BatchNormUse] = field(default_factory=list)
    pretraining: PixelStatistics | None = None
    """The mean and deviation of the pixels that its weights were trained on."""
    is_channels_last: bool = True
    has_padded_avg_pool: bool = False
    heads: list[str] = field(default_factory=list)
    """For a backbone or a module, the names of the layers that give the class scores."""
    blocks: int = 1
    """For a backbone or a module, the number of blocks before the head."""

    @property
    def band_groups(self) -> int:
        """Counts the passes of each image through the network. A backbone takes three bands."""
        return group_count(self.shape[0]) if self.model.backbone else 1

    def is_channels_last_on(self, device: str) -> bool:
        """Chooses the memory layout of a backbone or a module.

        With the channels last, CUDA's gradient of a padded average pool is wrong in the releases
        of PyTorch before July 2026.
        """
        return self.is_channels_last and not (self.has_padded_avg_pool and device == "cuda")

    def walk(self) -> Iterator[Node]:
        """Yields every node, those inside residual blocks included."""
        return _walk(self.nodes)


def group_count(channels: int) -> int:
    """Returns in how many groups an image's bands pass through a backbone."""
    return min(channels // 3 + channels % 3, _MOST_BAND_GROUPS)


def _walk(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _walk(node.branch + node.shortcut)


def plan_model(model: spec.ModelSpec, shape: Shape, classes: int) -> ModelPlan:
    """Fits a model to images of that shape and so many classes, or raises `SpecError`."""
    if model.layers is None:
        from orchestrator.models.tracing import trace_model

        return trace_model(model, shape, classes)
    nodes = _Resolver(classes).resolve(model.layers, "model.layers", shape)
    if _activation(nodes[-1]) == "softmax" and len(nodes) > 1:
        nodes.pop()  # The loss applies softmax; a second one would flatten the gradients.
    every = list(_walk(nodes))
    norms = (node for node in every if isinstance(node.layer, spec.BatchNorm))
    model_plan = ModelPlan(
        model,
        shape,
        classes,
        nodes,
        rows=list(_table_rows(nodes)),
        parameters=sum(node.parameters for node in every),
        multiply_adds=sum(node.layer.multiply_adds(node.input, node.output) for node in every),
        operations=len(every),
        values=sum(math.prod(node.output) for node in every),
        widest=max(math.prod(each) for node in every for each in (node.input, node.output)),
        norms=[BatchNormUse(node.path, node.input[1:] in ((), (1, 1))) for node in norms],
    )
    _check_output(model_plan)
    _check_size(model_plan)
    return model_plan


class _Resolver:
    """Turns written layers into nodes, and numbers the nodes of each kind."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.counts: Counter[str] = Counter()

    def resolve(
        self, layers: Sequence[spec.Layer | spec.Repeat], path: str, shape: Shape
    ) -> list[Node]:
        nodes: list[Node] = []
        for index, layer in enumerate(layers):
            here = f"{path}.{index}.{layer.kind}"
            for _ in range(layer.times if isinstance(layer, spec.Repeat) else 1):
                if isinstance(layer, spec.Repeat):
                    nodes += self.resolve(layer.layers, f"{here}.layers", shape)
                else:
                    nodes += self._expand(layer, here, shape)
                shape = nodes[-1].output
        return nodes

    def _expand(self, layer: spec.Layer, path: str, shape: Shape) -> list[Node]:
        """Spells out the flatten, batch norm and activation that a layer's options imply."""
        steps: list[spec.Layer] = [layer]
        if isinstance(layer, spec.MatrixLayer) and layer.batch_norm:
            steps = [layer.model_copy(update={"bias": False}), spec.BatchNorm()]
        if isinstance(layer, spec.Dense) and len(shape) > 1:
            steps.insert(0, spec.Flatten())
        if isinstance(layer, spec.MatrixLayer | spec.Residual) and layer.activation != "none":
            steps.append(spec.Activation(name=layer.activation))
        nodes = []
        for step in steps:
            nodes.append(self._node(step, path, shape))
            shape = nodes[-1].output
        return nodes

    def _node(self, layer: spec.Layer, path: str, shape: Shape) -> Node:
        kind = layer.name if isinstance(layer, spec.Activation) else layer.kind
        self.counts[kind] += 1
        if self.counts.total() > MAX_LAYERS:
            raise SpecError(path, f"the network may have at most {MAX_LAYERS:,} operations")
        name = f"{kind}{self.counts[kind]}"
        if not isinstance(layer, spec.Residual):
            try:
                return Node(name, path, layer, shape, layer.output_shape(shape, self.classes))
            except InputError as error:
                raise SpecError(path, str(error)) from None
        branch = self.resolve(layer.layers, f"{path}.layers", shape)
        shortcut = self._shortcut(branch, path, shape)
        return Node(name, path, layer, shape, branch[-1].output, branch, shortcut)

    def _shortcut(self, branch: list[Node], path: str, shape: Shape) -> list[Node]:
        target = branch[-1].output
        if target == shape:
            return []
        is_normalised = any(isinstance(node.layer, spec.BatchNorm) for node in branch)
        if len(shape) == len(target) == 1:
            return self._expand(spec.Dense(units=target[0], batch_norm=is_normalised), path, shape)
        for stride in range(1, max(shape[1:], default=0) + 1):
            if target[1:] == tuple(math.ceil(side / stride) for side in shape[1:]):
                conv = spec.Conv(
                    filters=target[0], kernel=1, stride=stride, batch_norm=is_normalised
                )
                return self._expand(conv, path, shape)
        raise SpecError(
            path,
            f"cannot add its input, {format_shape(shape)}, to its output, "
            f"{format_shape(target)}; use `padding: same` inside it",
        )


def _table_rows(nodes: list[Node], depth: int = 0, role: str = "") -> Iterator[LayerRow]:
    """Yields the layer table, in which an activation shares the row of the layer before it."""
    for index, node in enumerate(nodes):
        if _activation(node) and index and not _activation(nodes[index - 1]):
            continue
        has_follower = index + 1 < len(nodes) and not _activation(node)
        activation = _activation(nodes[index + 1]) if has_follower else None
        detail = ", ".join(filter(None, [role, *node.layer.details(), activation]))
        yield LayerRow(
            name=node.name,
            detail=detail,
            depth=depth,
            shape=node.output,
            parameters=node.parameters,
        )
        yield from _table_rows(node.branch, depth + 1)
        yield from _table_rows(node.shortcut, depth + 1, "shortcut")


def _activation(node: Node) -> str | None:
    return node.layer.name if isinstance(node.layer, spec.Activation) else None


def _check_output(model_plan: ModelPlan) -> None:
    for node in model_plan.walk():
        if _activation(node) == "softmax":
            raise SpecError(node.path, "softmax may only end the network")
    last, classes = model_plan.nodes[-1], model_plan.classes
    if last.output != (classes,):
        raise SpecError(
            last.path,
            f"the network ends with shape {format_shape(last.output)}, but the data has "
            f"{classes} classes; end it with `dense: classes`",
        )
    acting = [
        node for node in model_plan.nodes if not isinstance(node.layer, spec.Dropout | spec.Flatten)
    ]
    if acting and (name := _activation(acting[-1])):
        raise SpecError(acting[-1].path, f"{name} would distort the class scores; leave it out")
    if not any(isinstance(node.layer, spec.MatrixLayer) for node in model_plan.walk()):
        raise SpecError("model.layers", "the network has no conv or dense layer to train")


def _check_size(model_plan: ModelPlan) -> None:
    if model_plan.parameters > MAX_PARAMETERS:
        raise SpecError(
            max(model_plan.walk(), key=lambda node: node.parameters).path,
            f"the network has {model_plan.parameters:,} parameters; "
            f"the limit is {MAX_PARAMETERS:,}",
        )
    for node in model_plan.walk():
        if math.prod(node.output) > MAX_VALUES_PER_IMAGE:
            limit = f"the limit is {MAX_VALUES_PER_IMAGE:,} values"
            raise SpecError(node.path, f"its output is {format_shape(node.output)}; {limit}")
