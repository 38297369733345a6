"""Scales pixels of 0 to 255 to the values that a network takes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from orchestrator.spec.data import Scaling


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
        pretraining: tuple[Sequence[float], Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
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
