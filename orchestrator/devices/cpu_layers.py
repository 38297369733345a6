"""Layers that are slow on a CPU as PyTorch has them. Each computes what its base class does."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 1 << 16


class MaxPool(nn.MaxPool2d):
    """A max pool with a faster path for scoring with 2x2 windows."""

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or not _halves(self, input):
            return cast("Tensor", super().forward(input))
        # PyTorch would also work out where each maximum was.
        return torch.maximum(*_columns(torch.maximum(*_rows(input))))


class AvgPool(nn.AvgPool2d):
    """An average pool with a faster path for 2x2 windows."""

    def forward(self, input: Tensor) -> Tensor:
        if _halves(self, input) and _is_even(input):
            return cast("Tensor", _MeanOfFour.apply(input))
        if input.is_cuda and input.requires_grad and self.padding not in (0, (0, 0)):
            # With the channels last, CUDA's gradient is wrong in releases before July 2026.
            return _in_channels_last(super().forward(in_channels_first(input)))
        return super().forward(input)


class LayoutKeepingFlatten(nn.Flatten):
    """Hands its gradient back with the channels last, as any other layout is slow for a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.requires_grad and input.ndim == 4:
            input.register_hook(_in_channels_last)
        return super().forward(input)


class BitDropout(nn.Dropout):
    """Draws 16 bits a value, four values at a time, where PyTorch draws a double for each."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu):
            return super().forward(input)
        dropped, mask = min(round(self.p * _LEVELS), _LEVELS - 1), torch.empty_like(input)
        words = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16).as_strided(mask.shape, mask.stride())
        mask.copy_(draws >= dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped))
        return input * mask


class _MeanOfFour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return torch.add(*_columns(torch.add(*_rows(features)))).div_(4)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return F.interpolate(gradient / 4, scale_factor=2)


def is_tracing() -> bool:
    """Tell whether the model is being traced, as it is for ONNX Runtime."""
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def _halves(pool: nn.MaxPool2d | nn.AvgPool2d, features: Tensor) -> bool:
    # An export keeps the standard operation, for which runtimes have their own kernels.
    if not features.is_cpu or torch.compiler.is_exporting() or is_tracing():
        return False
    return pool.kernel_size == pool.stride == 2 and (_is_even(features) or not pool.ceil_mode)


def _is_even(features: Tensor) -> bool:
    return features.shape[2] % 2 == features.shape[3] % 2 == 0


def _rows(features: Tensor) -> tuple[Tensor, Tensor]:
    return features[:, :, :-1:2], features[:, :, 1::2]


def _columns(features: Tensor) -> tuple[Tensor, Tensor]:
    return features[..., :-1:2], features[..., 1::2]


def in_channels_first(features: Tensor) -> Tensor:
    """With one channel, `contiguous` would keep strides that CUDA takes for channels-last."""
    if features.shape[1] == 1:
        return features.clone(memory_format=torch.contiguous_format)
    return features.contiguous()


def _in_channels_last(features: Tensor) -> Tensor:
    return features.contiguous(memory_format=torch.channels_last)
