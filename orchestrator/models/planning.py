"""Draws up a blueprint. For a list of layers that is arithmetic, and needs no PyTorch."""

import math
from collections import Counter
from collections.abc import Sequence

from orchestrator.errors import SpecError
from orchestrator.models.plan import ModelPlan, Node, Norm, walk
from orchestrator.models.shapes import output_shape
from orchestrator.models.table import layer_rows
from orchestrator.runs.records.base import Shape, format_shape
from orchestrator.spec.model import (
    Activation,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Layer,
    ModelSpec,
    Primitive,
    Repeat,
    Residual,
    Weighted,
)

MAX_LAYERS = 2_000
MAX_PARAMETERS = 2_000_000_000
MAX_VALUES_PER_IMAGE = 1_000_000_000


def plan_model(model: ModelSpec, shape: Shape, classes: int) -> ModelPlan:
    if model.layers is None:
        from orchestrator.models.traced import measure

        return measure(model, shape, classes)
    nodes = _Resolver(classes).resolve(model.layers, "model.layers", shape)
    if _activation(nodes[-1]) == "softmax" and len(nodes) > 1:
        nodes.pop()  # The loss applies softmax; a second one would flatten the gradients.
    every = list(walk(nodes))
    norms = (node for node in every if isinstance(node.layer, BatchNorm))
    model_plan = ModelPlan(
        model,
        shape,
        classes,
        nodes,
        rows=list(layer_rows(nodes)),
        parameters=sum(node.parameters for node in every),
        multiply_adds=sum(node.multiply_adds for node in every),
        operations=len(every),
        values=sum(math.prod(node.output) for node in every),
        widest=max(math.prod(each) for node in every for each in (node.input, node.output)),
        norms=[Norm(node.path, node.input[1:] in ((), (1, 1))) for node in norms],
    )
    _check_output(model_plan, classes)
    _check_size(model_plan)
    return model_plan


class _Resolver:
    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.counts: Counter[str] = Counter()

    def resolve(self, layers: Sequence[Layer], path: str, shape: Shape) -> list[Node]:
        nodes: list[Node] = []
        for index, layer in enumerate(layers):
            here = f"{path}.{index}.{layer.kind}"
            for _ in range(layer.times if isinstance(layer, Repeat) else 1):
                if isinstance(layer, Repeat):
                    nodes += self.resolve(layer.layers, f"{here}.layers", shape)
                else:
                    nodes += self._expand(layer, here, shape)
                shape = nodes[-1].output
        return nodes

    def _expand(self, layer: Primitive | Residual, path: str, shape: Shape) -> list[Node]:
        """One written layer may stand for several operations."""
        steps: list[Primitive | Residual] = [layer]
        if isinstance(layer, Weighted) and layer.batch_norm:
            steps = [layer.model_copy(update={"bias": False}), BatchNorm()]
        if isinstance(layer, Dense) and len(shape) > 1:
            steps.insert(0, Flatten())
        if isinstance(layer, Weighted | Residual) and layer.activation != "none":
            steps.append(Activation(name=layer.activation))
        nodes = []
        for step in steps:
            nodes.append(self._node(step, path, shape))
            shape = nodes[-1].output
        return nodes

    def _node(self, layer: Primitive | Residual, path: str, shape: Shape) -> Node:
        kind = layer.name if isinstance(layer, Activation) else layer.kind
        self.counts[kind] += 1
        if self.counts.total() > MAX_LAYERS:
            raise SpecError(path, f"the network may have at most {MAX_LAYERS:,} operations")
        name = f"{kind}{self.counts[kind]}"
        if not isinstance(layer, Residual):
            return Node(name, path, layer, shape, output_shape(layer, shape, self.classes, path))
        branch = self.resolve(layer.layers, f"{path}.layers", shape)
        shortcut = self._shortcut(branch, path, shape)
        return Node(name, path, layer, shape, branch[-1].output, branch, shortcut)

    def _shortcut(self, branch: list[Node], path: str, shape: Shape) -> list[Node]:
        target = branch[-1].output
        if target == shape:
            return []
        is_normalised = any(isinstance(node.layer, BatchNorm) for node in branch)
        if len(shape) == len(target) == 1:
            return self._expand(Dense(units=target[0], batch_norm=is_normalised), path, shape)
        for stride in range(1, max(shape[1:], default=0) + 1):
            if target[1:] == tuple(math.ceil(side / stride) for side in shape[1:]):
                conv = Conv(filters=target[0], kernel=1, stride=stride, batch_norm=is_normalised)
                return self._expand(conv, path, shape)
        raise SpecError(
            path,
            f"cannot add its input, {format_shape(shape)}, to its output, "
            f"{format_shape(target)}; use `padding: same` inside it",
        )


def _activation(node: Node) -> str | None:
    return node.layer.name if isinstance(node.layer, Activation) else None


def _check_output(model_plan: ModelPlan, classes: int) -> None:
    for node in model_plan.walk():
        if _activation(node) == "softmax":
            raise SpecError(node.path, "softmax may only end the network")
    last = model_plan.nodes[-1]
    if last.output != (classes,):
        raise SpecError(
            last.path,
            f"the network ends with shape {format_shape(last.output)}, but the data has "
            f"{classes} classes; end it with `dense: classes`",
        )
    acting = [node for node in model_plan.nodes if not isinstance(node.layer, Dropout | Flatten)]
    if acting and (name := _activation(acting[-1])):
        raise SpecError(acting[-1].path, f"{name} would distort the class scores; leave it out")
    if not any(isinstance(node.layer, Weighted) for node in model_plan.walk()):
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
