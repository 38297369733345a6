"""Resizes pictures of any size as `data/conversion.py` does with Pillow, but inside an export.

The resizing operators of the runtimes differ from Pillow's and from each other. Two matrix products
give the same result everywhere, and their matrices are worked out from the size of the input.
"""

import torch
from torch import Tensor, nn

from orchestrator.spec.data import Resize


class PillowResize(nn.Module):
    """Stretches, crops or pads images (image, channel, height, width) of 0 to 255 to one size."""

    def __init__(self, height: int, width: int, resize: Resize) -> None:
        super().__init__()
        self.height, self.width, self.resize = height, width, resize

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (torch.arange(size) + 0.5 for size in images.shape[2:])
        # As tensors, the sizes stay variables of the exported graph.
        height, width = (torch.ones_like(each).sum().double() for each in (rows, columns))
        new_height, new_width = (height.new_tensor(size) for size in (self.height, self.width))
        used_height, used_width = height, width
        if self.resize == "crop":
            used_height = height.minimum(width * self.height / self.width)
            used_width = width.minimum(height * self.width / self.height)
        elif self.resize == "pad":
            new_height = new_height.minimum((height / width * self.width).round())
            new_width = new_width.minimum((width / height * self.height).round())
        across = _weights(columns, width, used_width, new_width, self.width)
        down = _weights(rows, height, used_height, new_height, self.height)
        # Pillow goes across first, and rounds after each direction.
        is_resized = (width != self.width) | (height != self.height)
        return _rounded(down @ _rounded(images @ across.T, is_resized), is_resized)


def _weights(sources: Tensor, size: Tensor, used: Tensor, filled: Tensor, total: int) -> Tensor:
    """Return the matrix of an antialiased bilinear filter along one axis.

    The middle `used` of the `size` pixels, whose centres are the `sources`, become the middle
    `filled` of `total` pixels. The others are black.
    """
    scale = used / filled.clamp(min=1)
    targets = torch.arange(total, dtype=torch.float64) + 0.5 - ((total - filled) / 2).round()
    centres = ((size - used) / 2 + targets * scale).float()
    weights = (1 - (sources - centres[:, None]).abs() / scale.clamp(min=1).float()).clamp(min=0)
    weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-6)
    return weights * ((targets > 0) & (targets < filled))[:, None]


def _rounded(images: Tensor, is_resized: Tensor) -> Tensor:
    """Images that have the right size already pass unchanged, also if they hold fractions."""
    return torch.where(is_resized, (images + 0.5).floor(), images)
