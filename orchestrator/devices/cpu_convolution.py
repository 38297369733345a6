"""A convolution and a dense layer that take a faster way to the same result, where there is one."""

from functools import cache
from math import ceil
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.devices.cpu_layers import is_tracing

# With fewer channels or pixels, Winograd's transforms cost more than they save.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 128, 256
# Its tiles take over twice the memory of the input.
_MOST_VALUES = 1 << 22
# These round less than the usual 0, 1, -1, 2, -2.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)
# With AVX-512, oneDNN's direct convolution is faster than the matrix products of Winograd's method.
_WINOGRAD_PAYS = torch.backends.cpu.get_cpu_capability() != "AVX512"
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


class Conv2d(nn.Conv2d):
    """A convolution that takes short cuts in training. Scores and exports use the standard one."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self._is_padded_3x3():
            if input.shape[2:] == (1, 1):
                return _middle_tap(input, self.weight, self.bias)
            if self._repays_winograd(input):
                return winograd(input, self.weight, self.bias)
        return super().forward(input)

    def _is_padded_3x3(self) -> bool:
        is_plain = self.groups == 1 and self.padding_mode == "zeros" and self.kernel_size == (3, 3)
        return is_plain and self.stride == self.dilation == self.padding == (1, 1)

    def _repays_winograd(self, features: Tensor) -> bool:
        # 16 bits are too few for its sums, and cuDNN has its own.
        if not (_WINOGRAD_PAYS and features.is_cpu) or torch.is_autocast_enabled("cpu"):
            return False
        is_wide = min(self.in_channels, self.out_channels) >= _FEWEST_CHANNELS
        return is_wide and _FEWEST_PIXELS * self.in_channels <= features.numel() <= _MOST_VALUES


class Linear(nn.Linear):
    """A dense layer that scores with oneDNN, which on AMD's CPUs is twice as fast as MKL."""

    def forward(self, input: Tensor) -> Tensor:
        is_traced = torch.compiler.is_compiling() or is_tracing()
        is_scoring = not (torch.is_grad_enabled() or is_traced)
        is_exact = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_scoring and is_exact and _HAS_ONEDNN and input.is_cpu and _has_many_rows(input):
            # PyTorch sends convolutions to oneDNN, and this is one with a 1x1 kernel.
            pixels = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
            output = F.conv2d(pixels, self.weight[..., None, None], self.bias)
            return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
        return super().forward(input)


def _has_many_rows(input: Tensor) -> bool:
    """A layer that is applied to each token or pixel has enough work to repay the detour."""
    return input.ndim > 2 and input.numel() > 0


def adopt_layers(network: nn.Module) -> None:
    """Turn a network's plain convolutions and dense layers into ours, keeping their weights."""
    for layer in network.modules():
        layer.__class__ = {nn.Conv2d: Conv2d, nn.Linear: Linear}.get(type(layer), type(layer))


def _middle_tap(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Around a single pixel, the other eight taps see only padding."""
    # The channels go last, so that the gradient comes back in the weight's layout.
    middle = weight.permute(0, 2, 3, 1)[:, 1, 1]
    return F.linear(features.flatten(1), middle, bias)[..., None, None]


def winograd(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve as Lavin and Gray (2016) do: a 4x4 tile of output takes 36 products, not 144."""
    images, channels, height, width = features.shape
    side = min(2, 3, 4, key=lambda n: ceil(height / n) * ceil(width / n) * (n + 2) ** 2)
    rows, columns, points = ceil(height / side), ceil(width / side), (side + 2) ** 2
    of_tiles, of_kernels, to_output = _transforms(side)
    margins = 0, 0, 1, columns * side - width + 1, 1, rows * side - height + 1
    tiles = of_tiles @ _tiles(F.pad(features.permute(0, 2, 3, 1), margins), side)
    kernels = of_kernels @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    products = _Products.apply(*(each.view(points, -1, channels) for each in (tiles, kernels)))
    output = (to_output @ products.flatten(1)).view(side, side, images, rows, columns, -1)
    output = output.permute(2, 3, 0, 4, 1, 5).reshape(images, rows * side, columns * side, -1)
    output = output[:, :height, :width]
    return cast("Tensor", output.contiguous() if bias is None else output + bias).movedim(3, 1)


def _tiles(padded: Tensor, side: int) -> Tensor:
    """Return a row for each position in a tile. Gathering has a faster gradient than `unfold`."""
    pixels = padded.flatten(0, 2)
    indices = torch.arange(len(pixels)).view(padded.shape[:3])
    indices = indices.unfold(1, side + 2, side).unfold(2, side + 2, side).permute(3, 4, 0, 1, 2)
    return pixels.index_select(0, indices.flatten()).view((side + 2) ** 2, -1)


@cache
def _transforms(side: int) -> tuple[Tensor, ...]:
    """Return Toom-Cook's matrices, which evaluate polynomials at some points and at infinity."""

    def powers(count: int) -> Tensor:
        finite = [[point**n for n in range(count)] for point in _POINTS[: side + 1]]
        return torch.tensor([*finite, [0] * (count - 1) + [1]], dtype=torch.float64)

    along_one_axis = powers(side + 2).inverse().T, powers(3), powers(side).T
    return tuple(torch.kron(*[each.contiguous()] * 2).float() for each in along_one_axis)


class _Products(torch.autograd.Function):
    """Autograd's own gradient for the kernels would be transposed, and need a slow copy."""

    @staticmethod
    def forward(ctx: Any, tiles: Tensor, kernels: Tensor) -> Tensor:
        ctx.save_for_backward(tiles, kernels)
        return tiles @ kernels.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        tiles, kernels = ctx.saved_tensors
        return gradient @ kernels, gradient.mT @ tiles
