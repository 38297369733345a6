"""A blueprint as PyTorch modules."""

from collections import OrderedDict
from collections.abc import Callable
from typing import assert_never

import torch
from torch import Tensor, nn

from orchestrator.devices.cpu_convolution import Conv2d
from orchestrator.devices.cpu_layers import AvgPool, BitDropout, LayoutKeepingFlatten, MaxPool
from orchestrator.devices.global_state import seeded
from orchestrator.models.plan import ModelPlan, Node
from orchestrator.models.traced import make_foreign
from orchestrator.spec.model import (
    Activation,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    GlobalPool,
    Pool,
    Residual,
)

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_RISING = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Dropout2d)


class ResidualBlock(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = self.branch(features) + self.shortcut(features)
        return total


class GlobalPool2d(nn.Module):
    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode

    def forward(self, features: Tensor) -> Tensor:
        if self.mode == "max":
            return nn.functional.adaptive_max_pool2d(features, 1).flatten(1)
        # With the channels last, so that the gradient comes back in that layout.
        return features.permute(0, 2, 3, 1).mean(dim=(1, 2))


class UnevenConv2d(nn.Conv2d):
    """Same padding for an even kernel, which needs one more pixel after than before."""

    def forward(self, input: Tensor) -> Tensor:
        before, after = (self.kernel_size[0] - 1) // 2, self.kernel_size[0] // 2
        return super().forward(nn.functional.pad(input, (before, after, before, after)))


def build_network(model_plan: ModelPlan, device: torch.device) -> nn.Module:
    """The network, laid out for speed. Its weights are yet to be initialised or loaded."""
    if not model_plan.nodes:
        return make_foreign(model_plan)[0].to(device)
    with seeded(0):
        network = _sequence(model_plan.nodes)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def _sequence(nodes: list[Node]) -> nn.Sequential:
    modules: list[tuple[str, nn.Module]] = []
    for node in nodes:
        module, place = _module(node), len(modules)
        # A rising function keeps the maximum, so it can run after the pool, on fewer values.
        while isinstance(module, MaxPool) and place and isinstance(modules[place - 1][1], _RISING):
            place -= 1
        modules.insert(place, (node.name, module))
    return nn.Sequential(OrderedDict(modules))


def _module(node: Node) -> nn.Module:
    inputs, outputs = node.input[0], node.output[0]
    match layer := node.layer:
        case Conv(padding="same") if layer.kernel % 2 == 0:
            return UnevenConv2d(inputs, outputs, layer.kernel, layer.stride, bias=layer.bias)
        case Conv():
            named = {"valid": 0, "same": layer.kernel // 2}
            padding = layer.padding if isinstance(layer.padding, int) else named[layer.padding]
            return Conv2d(inputs, outputs, layer.kernel, layer.stride, padding, bias=layer.bias)
        case Dense():
            return nn.Linear(inputs, outputs, bias=layer.bias)
        case Pool():
            return _pool(layer, node)
        case GlobalPool():
            return GlobalPool2d(layer.mode)
        case BatchNorm():
            norm = nn.BatchNorm1d if len(node.input) == 1 else nn.BatchNorm2d
            return norm(inputs, momentum=layer.momentum)
        case Dropout():
            return (BitDropout if layer.kind == "dropout" else nn.Dropout2d)(layer.rate)
        case Flatten():
            return LayoutKeepingFlatten()
        case Activation():
            return _ACTIVATIONS[layer.name]()
        case Residual():
            return ResidualBlock(_sequence(node.branch), _sequence(node.shortcut))
        case _:
            assert_never(layer)


def _pool(layer: Pool, node: Node) -> nn.Module:
    stride, is_same = layer.stride or layer.size, layer.padding == "same"
    # Half of the overhang is padded before the image; rounding up covers the rest.
    top, left = (
        max((after - 1) * stride + layer.size - before, 0) // 2
        for before, after in zip(node.input[1:], node.output[1:], strict=True)
    )
    if layer.kind == "max_pool":
        return MaxPool(layer.size, stride, (top, left), ceil_mode=is_same)
    return AvgPool(layer.size, stride, (top, left), is_same, count_include_pad=False)
