"""Scales pixels of 0 to 255 to the values that a network takes."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

from orchestrator.spec.data import Scaling

Statistics = tuple[Sequence[float], Sequence[float]]
"""The mean and the standard deviation of each channel."""

# These are ImageNet's, averaged over its channels.
_PHOTO_MEAN, _PHOTO_STD = 0.449, 0.226


class PixelScaler(nn.Module):
    """Normalises pixels by the data's mean and deviation, or by a backbone's `pretraining` ones."""

    offset: Tensor
    spread: Tensor
    layout = torch.channels_last

    def __init__(
        self,
        scaling: Scaling,
        mean: Sequence[float],
        std: Sequence[float],
        pretraining: Statistics | None = None,
    ) -> None:
        super().__init__()
        if scaling == "auto" and pretraining and len(mean) not in (1, len(pretraining[0])):
            pretraining = _for_bands(mean, std, pretraining)
        if scaling == "auto":
            scaling, (mean, std) = "standardize", pretraining or (mean, std)
        offset = [0.0 if scaling == "unit" else each for each in mean]
        # A channel that never varies has nothing to standardise.
        spread = [each if scaling == "standardize" and each > 0 else 1.0 for each in std]
        self.register_buffer("offset", torch.tensor(offset).view(-1, 1, 1) * 255)
        self.register_buffer("spread", torch.tensor(spread).view(-1, 1, 1) * 255)

    def forward(self, pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        # It always copies, as one channel's strides are ambiguous, yet decide the kernels' layout.
        scaled = (pixels - self.offset).div_(self.spread)
        return scaled.to(dtype, memory_format=self.layout, copy=True)


def _for_bands(mean: Sequence[float], std: Sequence[float], pretraining: Statistics) -> Statistics:
    """Returns the statistics that give each band the mean and contrast that photos had."""
    expected_mean, expected_std = map(fmean, pretraining)
    contrasts = [each / _PHOTO_STD for each in std]
    shift = expected_mean - _PHOTO_MEAN
    offsets = [own + shift * contrast for own, contrast in zip(mean, contrasts, strict=True)]
    return offsets, [expected_std * contrast for contrast in contrasts]
