"""Augments many images at once, on their device.

Randomness comes in as `draws`, a few numbers for each image and transform, so that an image is
changed in the same way on any device and by any worker.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import assert_never

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.data.images import Indices
from orchestrator.spec.data import (
    Augmentation,
    Crop,
    Elastic,
    Erase,
    Flip,
    Jitter,
    Mix,
    Rotate,
    Scale,
    Translate,
    View,
    Warp,
)

_DRAWS_PER_TRANSFORM = 5
_ELASTIC_KNOTS = 4
_MOST_ERASE_ASPECT = 3.0
# An undistorted crop of a picture that is wider than this would show too little of it.
_MOST_SQUEEZE = 2


def draw(transforms: Sequence[Augmentation], count: int, key: Sequence[int]) -> NDArray[np.float32]:
    """Draws numbers from 0 to 1 (image, transform, draw), all uniform but a mix's weight.

    The `key` begins with the seed and the epoch.
    """
    generator = np.random.default_rng([len(key), *key])
    bends = any(isinstance(transform, Elastic) for transform in transforms)
    each = 2 * _ELASTIC_KNOTS**2 if bends else _DRAWS_PER_TRANSFORM
    draws = generator.random((count, len(transforms), each), np.float32)
    for index, transform in enumerate(transforms):
        if isinstance(transform, Mix):
            draws[:, index, 1] = generator.beta(transform.alpha, transform.alpha, count)
        elif isinstance(transform, Flip) and transform.alternate:
            seed, epoch, *_ = key
            draws[:, index, 0] = (
                np.random.default_rng([seed, index]).integers(2, size=count) + epoch
            ) % 2
    return draws


def augment(
    images: Tensor, transforms: Sequence[Augmentation], draws: Tensor, squeeze: Tensor | None = None
) -> Tensor:
    """Changes float images (image, channel, height, width). Uncovered pixels are black.

    `squeeze` says how many times too narrow the network would see each whole image. Crops undo it.
    """
    if not transforms or not len(images):
        return images
    height, width = images.shape[2:]
    steps = list(zip(transforms, draws.unbind(dim=1), strict=True))
    warps = [
        _matrices(each, own, height, width, squeeze)
        for each, own in steps
        if isinstance(each, Warp)
    ]
    bends = [_bend(each, own, height, width) for each, own in steps if isinstance(each, Elastic)]
    if warps or bends:
        images = _resample(images, warps, bends)
    for transform, own in steps:
        if isinstance(transform, Jitter):
            images = _jitter(images, transform, own)
        elif isinstance(transform, Erase):
            images = _erase(images, transform, own)
    return images


def partners(draws: NDArray[np.float32], positions: Indices) -> Indices:
    """Picks the image that each one is mixed with.

    It comes from the whole split and not from the batch, which would depend on the number of
    workers.
    """
    return np.asarray(draws[positions, 2].astype(np.float64) * len(draws), np.int64)


def mix(images: Tensor, others: Tensor, how: Mix, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mixed images, and the share of each that came from the other image."""
    chosen, share, _, top, left = draws[:, :_DRAWS_PER_TRANSFORM].unbind(dim=1)
    # At most half, so that an image's own label stays its main one.
    taken = torch.minimum(share, 1 - share) * (chosen < how.probability)
    if how.kind == "mixup":
        return images.lerp(others, taken.view(-1, 1, 1, 1)), taken
    patch = _rectangle(images, taken.sqrt(), taken.sqrt(), top, left)
    return torch.where(patch, others, images), patch.float().mean(dim=(1, 2, 3))


def views_of(images: Tensor, views: Sequence[View]) -> Iterator[Tensor]:
    """Yields the images as they are, and under every combination of the test-time views."""
    if not views:
        yield images
        return
    view, *rest = views
    if isinstance(view, Flip):
        changed = [images.flip(3 if view.direction == "horizontal" else 2)]
    else:
        steps = [(view.pixels, 0), (-view.pixels, 0), (0, view.pixels), (0, -view.pixels)]
        padded, (height, width) = F.pad(images, [view.pixels] * 4), images.shape[2:]
        corners = [(view.pixels + down, view.pixels + right) for down, right in steps]
        changed = [padded[..., top : top + height, left : left + width] for top, left in corners]
    for each in (images, *changed):
        yield from views_of(each, rest)


def _matrices(warp: Warp, draws: Tensor, height: int, width: int, squeeze: Tensor | None) -> Tensor:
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
        case Crop():
            side = (warp.area + draws[:, 0] * (1 - warp.area)).sqrt()
            stretch = warp.aspect ** (signed[:, 1] / 2)
            if squeeze is not None:
                stretch = stretch / squeeze.clamp(1 / _MOST_SQUEEZE, _MOST_SQUEEZE).sqrt()
                side = side.minimum(stretch.minimum(1 / stretch))  # Both sides must fit.
            for axis, length in enumerate((side * stretch, side / stretch)):
                matrices[:, axis, axis] = length = length.clamp(max=1)
                matrices[:, axis, 2] = signed[:, 2 + axis] * (1 - length)
        case _:
            assert_never(warp)
    return matrices


def _bend(elastic: Elastic, draws: Tensor, height: int, width: int) -> Tensor:
    """Returns shifts (image, height, width, axis) that run smoothly between a few knots."""
    knots = (draws * 2 - 1).view(-1, 2, _ELASTIC_KNOTS, _ELASTIC_KNOTS) * 2 * elastic.share
    moves = F.interpolate(knots, (height, width), mode="bilinear", align_corners=True)
    return moves.permute(0, 2, 3, 1)


def _resample(images: Tensor, warps: list[Tensor], bends: list[Tensor]) -> Tensor:
    """Applies all warps in one interpolation, which is faster and loses less detail."""
    unchanged = torch.eye(3, device=images.device).expand(len(images), 3, 3)
    combined = reduce(torch.matmul, warps or [unchanged])
    grid = F.affine_grid(combined[:, :2], list(images.shape), align_corners=False)
    return F.grid_sample(images, sum(bends, grid), align_corners=False)


def _jitter(images: Tensor, jitter: Jitter, draws: Tensor) -> Tensor:
    """Every change of colour is linear, so one matrix and one offset an image make them all."""
    signed = draws[:, :4] * 2 - 1
    brightness, contrast, saturation = (1 + signed[:, :3] * jitter.strength).T[..., None, None]
    channels = images.shape[1]
    same = torch.eye(channels, device=images.device)
    colours = same
    if channels == 3:
        grey = torch.full_like(same, 1 / 3)
        # A turn of hue is a rotation about the axis of greys.
        angle = (signed[:, 3] * jitter.hue * 2 * math.pi)[:, None, None]
        across = (same.roll(1, 0) - same.roll(-1, 0)) / math.sqrt(3)
        colours = grey + saturation * (angle.cos() * (same - grey) + angle.sin() * across)
    pixels = images.flatten(2)
    offset = pixels.mean(dim=(1, 2), keepdim=True) * brightness * (1 - contrast)
    changed = torch.baddbmm(offset, colours * brightness * contrast, pixels)
    return changed.clamp_(0, 255).view(images.shape)


def _erase(images: Tensor, erase: Erase, draws: Tensor) -> Tensor:
    chosen, area, aspect, top, left = draws[:, :_DRAWS_PER_TRANSFORM].unbind(dim=1)
    side = (area * erase.area).sqrt() * (chosen < erase.probability)
    stretch = _MOST_ERASE_ASPECT ** (aspect - 0.5)
    blank = _rectangle(images, side * stretch, side / stretch, top, left)
    return images.masked_fill(blank, 0)


def _rectangle(images: Tensor, height: Tensor, width: Tensor, top: Tensor, left: Tensor) -> Tensor:
    """Returns a mask for each image. Sizes and offsets are fractions from 0 to 1."""
    rows, columns = _interval(images.shape[2], height, top), _interval(images.shape[3], width, left)
    return rows[:, None, :, None] & columns[:, None, None, :]


def _interval(pixels: int, length: Tensor, offset: Tensor) -> Tensor:
    centres = (torch.arange(pixels, device=length.device) + 0.5) / pixels
    start = offset * (1 - length)
    return (centres >= start[:, None]) & (centres < (start + length)[:, None])
