"""Describes each image by a vector, in which images that show the same thing lie close together."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.dataset import DataSplits, Split, summarise
from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import Indices
from orchestrator.data.loader import BatchLoader
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.hardware import fastest_precision, get_device
from orchestrator.models.backbones import fetch_weights
from orchestrator.models.build import build_network, initialise
from orchestrator.models.plan import plan_model
from orchestrator.search.candidates import DINOV2_S, is_small
from orchestrator.spec.model import ModelSpec, Shape
from orchestrator.training.frozen import FrozenLayers

# The backbone's input size for up to so many images, which keeps a CPU's pass to a few minutes.
_SIDES = {224: 3_000, 168: 10_000, 112: math.inf}
_LEAST_SIDE_FOR_BACKBONE = 16
# Gradients are taken at no more than this size, in so many directions and cells a side.
_GRADIENT_SIDE, _DIRECTIONS, _CELLS = 32, 12, 7
# A gradient counts for a direction by the cosine between them, raised to this power.
_SHARPNESS = 6
_COLOUR_CELLS = 4


def backbone_input_size(shape: Shape, images: int) -> int | None:
    """Choose the backbone's input size, or None if gradients describe such images better."""
    if not is_small(shape):
        return next(side for side, most in _SIDES.items() if images <= most)
    is_like_digits = shape[0] == 1 or min(shape[1:]) < _LEAST_SIDE_FOR_BACKBONE
    return None if is_like_digits else min(_SIDES)


def backbone_features(
    dataset: DataSplits, rows: Indices, side: int, device: torch.device, on_progress: OnProgress
) -> Tensor:
    """Return DINOv2's features of these rows, from the cache that training uses too."""
    data = summarise(dataset)
    model = ModelSpec(backbone=DINOV2_S.name, input_size=side, interpolation="auto")
    fetch_weights(model, on_progress, offline=False)
    plan = plan_model(model, data.shape, len(data.classes))
    initialise(network := build_network(plan, device), plan, seed=0)
    scaler = PixelScaler("auto", data.mean, data.std, plan.pretraining).to(device)
    hardware = get_device(device, fastest_precision(device))
    frozen = FrozenLayers.before(0, network, plan, scaler, hardware, dataset.decoded)
    assert frozen
    loader = BatchLoader(Split(dataset.decoded.pool, rows), device)
    try:
        return _of_all(loader, frozen.features, frozen.batch_size, on_progress)
    finally:
        frozen.save()  # An audit that is interrupted then goes on where it was.


def gradient_features(dataset: DataSplits, rows: Indices, on_progress: OnProgress) -> Tensor:
    """Return histograms of oriented gradients (HOG) and coarse colours, which need no weights."""
    loader = BatchLoader(Split(dataset.decoded.pool, rows), torch.device("cpu"))

    def describe(loader: BatchLoader, positions: Indices) -> Tensor:
        pixels = loader.take(positions)[0] / 255
        colours = F.adaptive_avg_pool2d(pixels, _COLOUR_CELLS).flatten(1)
        histograms = _gradient_histograms(pixels.mean(dim=1, keepdim=True))
        return torch.cat([histograms, colours / math.sqrt(colours.shape[1])], dim=1)

    return _of_all(loader, describe, max(1, loader.chunk_images // _DIRECTIONS), on_progress)


def _gradient_histograms(grey: Tensor) -> Tensor:
    height, width = (min(side, _GRADIENT_SIDE) for side in grey.shape[2:])
    grey = F.pad(F.adaptive_avg_pool2d(grey, (height, width)), (1, 1, 1, 1), "replicate")
    sobel = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    gradients = F.conv2d(grey, torch.stack([sobel, sobel.T])[:, None]).flatten(2)
    lengths = gradients.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-6)
    angles = torch.arange(_DIRECTIONS) * 2 * math.pi / _DIRECTIONS
    cosines = torch.stack([angles.cos(), angles.sin()], dim=1) @ (gradients / lengths)
    strengths = cosines.relu_().pow_(_SHARPNESS).mul_(lengths).unflatten(2, (height, width))
    histograms = _cell_weights(height) @ strengths @ _cell_weights(width).T
    return F.normalize(histograms.flatten(1).sqrt())


def _cell_weights(side: int) -> Tensor:
    """The cells overlap smoothly, so that a small shift changes the histograms little."""
    offsets = (torch.arange(side) + 0.5) * _CELLS / side - (torch.arange(_CELLS)[:, None] + 0.5)
    return torch.exp(-2 * offsets.square())


def _of_all(
    loader: BatchLoader,
    describe: Callable[[BatchLoader, Indices], Tensor],
    batch_size: int,
    on_progress: OnProgress,
) -> Tensor:
    count = len(loader.split)
    features = torch.empty(count, describe(loader, np.arange(1)).shape[1])
    for first in range(0, count, batch_size):
        end = min(first + batch_size, count)
        features[first:end] = describe(loader, np.arange(first, end))
        on_progress("Computing features", end, count)
    return features
