"""Augmentation of many images at once, on their device.

Randomness comes in as `draws`, one row of uniform numbers an image, so that an image is changed
in the same way on any device and by any worker.
"""

import math
from collections.abc import Sequence
from typing import assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.spec.data import Augmentation, Erase, Flip, Rotate, Scale, Translate, Warp

DRAWS_PER_TRANSFORM = 5
_MOST_ERASE_ASPECT = 3.0


def augment(images: Tensor, transforms: Sequence[Augmentation], draws: Tensor) -> Tensor:
    """Changes float images (image, channel, height, width). Uncovered pixels are black."""
    if not transforms or not len(images):
        return images
    height, width = images.shape[2:]
    steps = list(zip(transforms, draws.split(DRAWS_PER_TRANSFORM, dim=1), strict=True))
    warps = [_matrices(each, own, height, width) for each, own in steps if isinstance(each, Warp)]
    if warps:
        images = _resample(images, warps)
    for transform, own in steps:
        if isinstance(transform, Erase):
            images = _erase(images, transform, own)
    return images


def _matrices(warp: Warp, draws: Tensor, height: int, width: int) -> Tensor:
    """Maps from output to input positions, which run from -1 to 1 along each side."""
    matrices = torch.eye(3, device=draws.device).repeat(len(draws), 1, 1)
    signed = draws * 2 - 1
    match warp:
        case Translate():
            # By whole pixels, so that the image is not blurred.
            matrices[:, 0, 2] = (signed[:, 0] * warp.share * width).round() * 2 / width
            matrices[:, 1, 2] = (signed[:, 1] * warp.share * height).round() * 2 / height
        case Rotate():
            angle = signed[:, 0] * math.radians(warp.degrees)
            matrices[:, 0, 0] = matrices[:, 1, 1] = angle.cos()
            matrices[:, 0, 1] = -angle.sin() * height / width
            matrices[:, 1, 0] = angle.sin() * width / height
        case Scale():
            matrices[:, 0, 0] = matrices[:, 1, 1] = 1 / (1 + signed[:, 0] * warp.share)
        case Flip():
            axis = 0 if warp.direction == "horizontal" else 1
            matrices[:, axis, axis] = torch.where(signed[:, 0] < 0, -1.0, 1.0)
        case _:
            assert_never(warp)
    return matrices


def _resample(images: Tensor, warps: list[Tensor]) -> Tensor:
    """Applies all warps in one interpolation, which is faster and loses less detail."""
    combined = warps[0]
    for matrices in warps[1:]:
        combined = combined @ matrices
    grid = F.affine_grid(combined[:, :2], list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def _erase(images: Tensor, erase: Erase, draws: Tensor) -> Tensor:
    chosen, area, aspect, top, left = draws.unbind(dim=1)
    side = (area * erase.area).sqrt()
    stretch = _MOST_ERASE_ASPECT ** (aspect - 0.5)
    rows = _band(images.shape[2], side * stretch, top) & (chosen < erase.probability)[:, None]
    columns = _band(images.shape[3], side / stretch, left)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _band(pixels: int, length: Tensor, offset: Tensor) -> Tensor:
    """For each image, which pixels along one side lie in a band of the given relative length."""
    centres = (torch.arange(pixels, device=length.device) + 0.5) / pixels
    start = offset * (1 - length)
    return (centres >= start[:, None]) & (centres < (start + length)[:, None])
