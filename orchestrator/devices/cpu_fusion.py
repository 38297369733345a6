"""A convolution, a 2x2 max pool and a ReLU as one layer, which trains faster on a CPU.

Only a window's largest value has a gradient, and only if it is positive. So at least three
quarters of the products in the convolution's backward pass are zero, and can be skipped.

The kernels take maps with the channels last, and channels in whole vectors of `LANES`.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.devices import cpu_kernels
from orchestrator.devices.cpu import LANES
from orchestrator.devices.cpu_simd import launch


class ConvPoolReLU(nn.Module):
    """Wraps a square convolution of stride 1 that has a bias, and shares its weights."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, input: Tensor) -> Tensor:
        function = _LaterLayer if input.requires_grad else _FirstLayer
        output = function.apply(input, self.conv.weight, self.conv.bias, self.conv.padding[0])
        return cast("Tensor", output)


class _FirstLayer(torch.autograd.Function):
    """Images have too few channels to fill a vector, so the lanes are the filters."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
        pixels, side = F.pad(images.float(), [padding] * 4).contiguous(), weight.shape[2]
        weights, bias = _in_blocks(weight.permute(1, 2, 3, 0)), _in_lanes(bias)
        rows, columns = ((each - side + 1) // 2 for each in pixels.shape[2:])
        outputs = images.new_empty(len(images), rows, columns, len(bias))
        winners = torch.empty_like(outputs, dtype=torch.uint8)
        ctx.sizes, ctx.side = (*pixels.shape, *outputs.shape[1:]), side
        kernel = cpu_kernels.first_layer_forward(side)
        launch(kernel, pixels, weights, bias, outputs, winners, *ctx.sizes)
        ctx.save_for_backward(pixels, weights, bias, winners)
        return _from_lanes(outputs, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pixels, weights, bias, winners = ctx.saved_tensors
        sums, filters = (_per_thread(weights.shape), _per_thread(bias.shape)), gradient.shape[1]
        kernel, gradients = cpu_kernels.first_layer_backward(ctx.side), _map_in_lanes(gradient)
        launch(kernel, pixels, gradients, winners, *sums, *ctx.sizes)
        of_weights, of_bias = (each.sum(0) for each in sums)
        return None, _from_blocks(of_weights, filters).permute(3, 0, 1, 2), of_bias[:filters], None


class _LaterLayer(torch.autograd.Function):
    """The convolution itself is PyTorch's. In its gradients, the lanes are the input's channels."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
        features = _map_in_lanes(F.conv2d(input, weight, bias, padding=padding))
        images, height, width, filters = features.shape
        outputs = features.new_empty(images, height // 2, width // 2, filters)
        winners = torch.empty_like(outputs, dtype=torch.uint8)
        launch(cpu_kernels.pool_forward, features, outputs, winners, *features.shape)
        ctx.save_for_backward(input, weight, winners[..., : len(weight)].contiguous())
        ctx.padding = padding
        return _from_lanes(outputs, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, winners = ctx.saved_tensors
        filters, channels, side, _ = weight.shape
        inputs, weights = _map_in_lanes(input), _in_blocks(weight.permute(0, 2, 3, 1))
        gradients = gradient.permute(0, 2, 3, 1).float().contiguous()
        of_inputs, windows = torch.empty_like(inputs), winners.shape[1:]
        sums = _per_thread(weights.shape), _per_thread([filters])
        planes = _per_thread([2, *(each + 2 * ctx.padding for each in input.shape[2:]), LANES])
        corners, ends = _per_thread(windows, torch.int32), _per_thread([filters], torch.int32)
        scratch = planes, corners, _per_thread(windows), ends
        tensors = inputs, weights, gradients, winners, of_inputs, *sums, *scratch
        sizes = *inputs.shape, ctx.padding, *windows
        launch(cpu_kernels.sparse_backward(side), *tensors, *sizes)
        of_weights, of_bias = (each.sum(0) for each in sums)
        of_weight = _from_blocks(of_weights, channels).permute(0, 3, 1, 2)
        return _from_lanes(of_inputs, channels), of_weight, of_bias, None


def _per_thread(shape: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(torch.get_num_threads(), *shape, dtype=dtype)


def _in_lanes(values: Tensor) -> Tensor:
    """Fill the last axis up with zeros, to whole vectors."""
    missing = -values.shape[-1] % LANES
    return (F.pad(values, (0, missing)) if missing else values).contiguous()


def _map_in_lanes(features: Tensor) -> Tensor:
    return _in_lanes(features.permute(0, 2, 3, 1))


def _from_lanes(features: Tensor, channels: int) -> Tensor:
    return features[..., :channels].contiguous().permute(0, 3, 1, 2)


def _in_blocks(weight: Tensor) -> Tensor:
    """Cut the last axis into vectors, and give each of them its own block of memory."""
    return torch.unflatten(_in_lanes(weight), -1, (-1, LANES)).movedim(-2, 0).contiguous()


def _from_blocks(blocks: Tensor, size: int) -> Tensor:
    return blocks.movedim(0, -2).flatten(-2)[..., :size]
