"""Chooses the layers that train with the CPU's fused kernels, from sizes alone and never by timing.

The kernels round differently from PyTorch's, so a choice by timing would make runs unrepeatable.
"""

import math
from typing import cast

import torch
from torch import nn

from orchestrator.devices.base import Device
from orchestrator.devices.cpu import LANES, CpuDevice
from orchestrator.devices.cpu_convolution import Conv2d
from orchestrator.devices.cpu_layers import MaxPool
from orchestrator.models.plan import ModelPlan, Node

# So many values of a convolution's output save a thread about twice the time of the compilation.
_LEAST_VALUES_PER_THREAD = 2e9
# The first layer's kernels compute in fp32 and skip nothing, so they pay only with few taps.
_MOST_FIRST_TAPS = 27
# With more pixels or weights, a later layer's sums no longer fit in a core's cache.
_MOST_PIXELS, _MOST_WEIGHTS = 32 * 32, 128 * 64 * 9


def fuse_layers(network: nn.Module, plan: ModelPlan, device: Device, images: int) -> nn.Module:
    """Return the fastest form in which to train a network on so many images, with its own weights.

    The network itself stays as it is, for scoring, checkpoints and exports.
    """
    if not (plan.nodes and isinstance(device, CpuDevice) and device.has_fused_kernels):
        return network
    nodes = {node.name: node for node in plan.nodes}
    names, layers = list(dict(network.named_children())), list(network.children())
    starts = [at for at, name in enumerate(names) if _is_fusible(layers, at, nodes[name])]
    # In bf16, a later layer gains only as far as its ReLU is shut, which cannot be known yet.
    sure_gains = [at for at in starts if _is_first(layers, at) or device.dtype == torch.float32]
    values = sum(_values_in_lanes(nodes[names[at]]) for at in sure_gains)
    if images * values < _LEAST_VALUES_PER_THREAD * torch.get_num_threads():
        return network
    from orchestrator.devices.cpu_fusion import ConvPoolReLU  # Only these runs wait for Numba.

    for at in reversed(starts):
        layers[at : at + 3] = [ConvPoolReLU(cast("Conv2d", layers[at]))]
    return nn.Sequential(*layers)


def _is_fusible(layers: list[nn.Module], at: int, node: Node) -> bool:
    """`make_sequential` has already moved the pool ahead of the ReLU."""
    match layers[at : at + 3]:
        case [Conv2d(stride=(1, 1)) as conv, MaxPool(kernel_size=2, stride=2) as pool, nn.ReLU()]:
            has_overhang = pool.ceil_mode and any(side % 2 for side in node.output[1:])
            if has_overhang or conv.bias is None or conv.kernel_size[0] not in (3, 5):
                return False
            if _is_first(layers, at):
                return conv.weight[0].numel() <= _MOST_FIRST_TAPS
            is_small = math.prod(node.input[1:]) <= _MOST_PIXELS
            return is_small and conv.weight.numel() <= _MOST_WEIGHTS
        case _:
            return False


def _is_first(layers: list[nn.Module], at: int) -> bool:
    """The first layer with weights needs no gradient for its input."""
    return not any(list(each.parameters()) for each in layers[:at])


def _values_in_lanes(node: Node) -> int:
    filters, height, width = node.output
    return math.ceil(filters / LANES) * LANES * height * width
