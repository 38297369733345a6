"""Builds the PyTorch modules for a list of layers, and draws their first weights."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import assert_never

import torch
from torch import Tensor, nn

from orchestrator.devices.cpu_convolution import Conv2d
from orchestrator.devices.cpu_layers import AvgPool, BitDropout, LayoutKeepingFlatten, MaxPool
from orchestrator.devices.global_state import seeded
from orchestrator.models.plan import ModelPlan, Node
from orchestrator.spec import model as spec

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_INITS: dict[str, Callable[..., Tensor]] = {
    "he": nn.init.kaiming_normal_,
    "he_uniform": nn.init.kaiming_uniform_,
    "glorot": nn.init.xavier_uniform_,
    "glorot_normal": nn.init.xavier_normal_,
    "lecun": partial(nn.init.kaiming_normal_, nonlinearity="linear"),
    "pytorch": partial(nn.init.kaiming_uniform_, a=math.sqrt(5)),
    "identity": lambda weight, generator: _with_identity(
        _INITS["pytorch"](weight, generator=generator)
    ),
}
_MONOTONIC = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Dropout2d)
_SATURATING = {"tanh", "sigmoid"}
# After a ReLU, the largest value in a window is about twice as large as a typical one.
_MAX_POOL_AMPLIFICATION = 2


def make_module(node: Node) -> nn.Module:
    """Returns the module for one layer. Images reach it as (batch, channel, height, width)."""
    inputs, outputs = node.input[0], node.output[0]
    match layer := node.layer:
        case spec.Conv(padding="same") if layer.kernel % 2 == 0:
            return UnevenConv2d(inputs, outputs, layer.kernel, layer.stride, bias=layer.bias)
        case spec.Conv():
            named = {"valid": 0, "same": layer.kernel // 2}
            padding = layer.padding if isinstance(layer.padding, int) else named[layer.padding]
            return Conv2d(inputs, outputs, layer.kernel, layer.stride, padding, bias=layer.bias)
        case spec.Dense():
            return nn.Linear(inputs, outputs, bias=layer.bias)
        case spec.Pool():
            return _pool(layer, node)
        case spec.GlobalPool():
            return GlobalPool2d(layer.mode)
        case spec.BatchNorm():
            norm = nn.BatchNorm1d if len(node.input) == 1 else nn.BatchNorm2d
            return norm(inputs, momentum=layer.momentum)
        case spec.Dropout():
            return (BitDropout if layer.kind == "dropout" else nn.Dropout2d)(layer.rate)
        case spec.Flatten():
            return LayoutKeepingFlatten()
        case spec.Activation():
            return _ACTIVATIONS[layer.name]()
        case spec.Residual():
            return ResidualBlock(make_sequential(node.branch), make_sequential(node.shortcut))
        case _:
            assert_never(layer)  # The layer is declared in the spec, but has no case above.


def make_sequential(nodes: list[Node]) -> nn.Sequential:
    """Chains the nodes' modules under the nodes' names."""
    modules: list[tuple[str, nn.Module]] = []
    for node in nodes:
        module, at = make_module(node), len(modules)
        count = sum(each.numel() for each in module.parameters())
        if count != node.parameters and not node.branch:
            raise TypeError(f"{node.name} has {count} parameters, but declares {node.parameters}")
        # A monotonic function keeps the maximum, so it can run after the pool, on fewer values.
        while isinstance(module, MaxPool) and at and isinstance(modules[at - 1][1], _MONOTONIC):
            at -= 1
        modules.insert(at, (node.name, module))
    return nn.Sequential(OrderedDict(modules))


def _pool(layer: spec.Pool, node: Node) -> nn.Module:
    stride, is_same = layer.stride or layer.size, layer.padding == "same"
    # Half of the overhang is padded before the image; rounding up covers the rest.
    top, left = (
        max((after - 1) * stride + layer.size - before, 0) // 2
        for before, after in zip(node.input[1:], node.output[1:], strict=True)
    )
    if layer.kind == "max_pool":
        return MaxPool(layer.size, stride, (top, left), ceil_mode=is_same)
    return AvgPool(layer.size, stride, (top, left), is_same, count_include_pad=False)


class ResidualBlock(nn.Module):
    """Adds the outputs of a branch and a shortcut."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = self.branch(features) + self.shortcut(features)
        return total


class GlobalPool2d(nn.Module):
    """Reduces each channel to its mean or its maximum."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode

    def forward(self, features: Tensor) -> Tensor:
        if self.mode == "max":
            return nn.functional.adaptive_max_pool2d(features, 1).flatten(1)
        # With the channels last, so that the gradient comes back in that layout.
        return features.permute(0, 2, 3, 1).mean(dim=(1, 2))


class UnevenConv2d(nn.Conv2d):
    """Gives an even kernel same padding, which needs one more pixel after than before."""

    def forward(self, input: Tensor) -> Tensor:
        before, after = (self.kernel_size[0] - 1) // 2, self.kernel_size[0] // 2
        return super().forward(nn.functional.pad(input, (before, after, before, after)))


@torch.no_grad()
def initialise_layers(network: nn.Module, model_plan: ModelPlan, seed: int) -> None:
    """Draws weight matrices that keep the signal's variance. Other layers start as in PyTorch."""
    modules = {name.rpartition(".")[2]: module for name, module in network.named_modules()}
    with seeded(seed):
        for node in model_plan.walk():
            if node.parameters and not isinstance(node.layer, spec.MatrixLayer):
                modules[node.name].load_state_dict(make_module(node).state_dict())
    generator = torch.Generator().manual_seed(seed)
    for node, init, scale in choose_inits(model_plan.nodes, model_plan.model.init):
        weight, bias = modules[node.name].get_parameter("weight"), modules[node.name].bias
        weight.copy_(_INITS[init](torch.empty(weight.shape), generator=generator) * scale)
        if isinstance(bias, Tensor):
            bound = 1 / math.sqrt(weight[0].numel()) if init == "pytorch" else 0.0
            bias.copy_(torch.empty(bias.shape).uniform_(-bound, bound, generator=generator))
    for node in model_plan.walk():
        if node.branch and model_plan.model.init == "auto":
            _silence(node.branch[-1], modules[node.branch[-1].name])


def _with_identity(weight: Tensor) -> Tensor:
    """Makes the first outputs repeat the inputs, so that a deep network starts as a shallow one."""
    (nn.init.dirac_ if weight.ndim == 4 else nn.init.eye_)(weight[: weight.shape[1]])
    return weight


def _silence(last: Node, module: nn.Module) -> None:
    """Starts a residual branch at zero, so that depth does not swell the signal."""
    if isinstance(last.layer, spec.MatrixLayer):
        if last.layer.init is None:
            module.get_parameter("weight").zero_()
    elif last.parameters:
        for parameter in module.parameters():
            if (parameter == 1).all():  # This is the scale of a norm, of whatever kind.
                parameter.zero_()


def choose_inits(nodes: list[Node], default: spec.Init) -> Iterator[tuple[Node, spec.Init, float]]:
    """Yields each conv and dense node with its initialisation and a factor for its weights."""
    for index, node in enumerate(nodes):
        yield from choose_inits(node.branch, default)
        yield from choose_inits(node.shortcut, default)
        if isinstance(node.layer, spec.MatrixLayer):
            if (init := node.layer.init or default) == "auto":
                yield node, _suited_to(nodes[index + 1 :]), 1 / _amplification(nodes[:index])
            else:
                yield node, init, 1.0


def _amplification(preceding: list[Node]) -> float:
    """Estimates how much max pools and dropout have enlarged the signal since the last weights.

    The usual initialisations ignore both. A network with several of them then starts with large,
    random logits, and spends its first steps on shrinking those.
    """
    factor = 1.0
    for node in reversed(preceding):
        if node.parameters:
            break
        if isinstance(node.layer, spec.Dropout):
            factor /= math.sqrt(1 - node.layer.rate)
        elif isinstance(node.layer, spec.Pool) and node.layer.kind == "max_pool":
            factor *= min(node.layer.size, _MAX_POOL_AMPLIFICATION)
    return factor


def _suited_to(following: list[Node]) -> spec.Init:
    for node in following:
        if isinstance(node.layer, spec.Activation):
            return "glorot" if node.layer.name in _SATURATING else "he"
        if isinstance(node.layer, spec.MatrixLayer) or node.branch:
            break
    return "lecun"
