"""Tells whether a picture is unlike the training data, by its features and by its pixels.

The features are the input of the network's head. They are scaled to unit length and compared with
one Gaussian, by the Mahalanobis distance. A small network that was trained from scratch is blind
to much that it did not need, so a picture's brightness and contrast get a Gaussian too.

Only means and principal directions over many pictures are stored, and nothing of any single one.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.familiarity import brightness, brightness_limits
from orchestrator.devices.global_state import seeded
from orchestrator.models.plan import ModelPlan
from orchestrator.runs.records.data import DataSummary

PREFIX = "unfamiliar."
"""The names of the detector's tensors begin so, among the model's weights."""
LEAST_IMAGES = 50
"""With fewer images nothing is fitted, and only the brightness is looked at."""

# These fractions of the pictures that are like the training data are marked all the same.
_FEATURE_FALSE_ALARMS, _PIXEL_FALSE_ALARMS = 0.035, 0.003
# Smaller differences than these are rounding: in a vector of unit length, and in pixels of 0 to 1.
_FEATURE_NOISE, _PIXEL_NOISE = 0.02, 0.005
# One in a thousand points of a Gaussian in the plane is farther out. Few images cannot show that.
_LEAST_PIXEL_LIMIT = 13.8
_MOST_FEATURES, _MOST_DIRECTIONS, _IMAGES_PER_DIRECTION = 2048, 24, 20
_MOST_FROM_ONE_IMAGE = 0.25
_FOLDS = 5
# With fewer channels, a feature map says too little without its positions.
_LEAST_POOLED_CHANNELS = 16


class Gaussian(nn.Module):
    """A normal distribution with a variance for each principal direction, and one for the rest."""

    mean: Tensor
    directions: Tensor
    variances: Tensor
    other_variance: Tensor
    limit: Tensor
    """The distance beyond which a point is unfamiliar."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.contiguous())

    @classmethod
    def fit(cls, points: Tensor, directions: int, noise: float) -> Self:
        """Fit it to the rows of `points`, with at most so many principal directions."""
        (count, size), mean = points.shape, points.mean(dim=0)
        centred = points - mean
        with seeded(0):
            shares, lengths, axes = torch.svd_lowrank(centred, min(directions, size), niter=1)
        # A direction that comes mostly from one odd picture would be a likeness of that picture.
        is_shared = shares.square().amax(dim=0) <= _MOST_FROM_ONE_IMAGE
        variances = lengths.square() * is_shared / count
        rest = centred.square().sum() / count - variances.sum()
        other = (rest / max(size - int(is_shared.sum()), 1)).clamp(min=noise**2 / size)
        return cls(
            mean=mean,
            directions=axes * is_shared,
            variances=variances + other,
            other_variance=other,
            limit=torch.tensor(math.inf),
        )

    def distances(self, points: Tensor, *, normalise: bool = False) -> Tensor:
        """Return the squared Mahalanobis distance of each row, or of that row at unit length.

        It is multiplied out, since copies of the points would slow a small network's predictions.
        """
        lengths = torch.linalg.vector_norm(points, dim=1)
        scales = 1 / lengths.clamp(min=1e-12) if normalise else torch.ones_like(lengths)
        axes = torch.cat([self.directions, self.mean[:, None]], dim=1)
        products = (points @ axes) * scales[:, None] - self.mean @ axes
        along = products[:, :-1].square()
        whole = torch.square(lengths * scales) - self.mean.square().sum() - 2 * products[:, -1]
        return (along / self.variances).sum(dim=1) + (
            whole - along.sum(dim=1)
        ) / self.other_variance

    def forward(self, points: Tensor, *, normalise: bool = False) -> Tensor:
        distances = self.distances(points, normalise=normalise)
        return ~(distances <= self.limit)  # So NaN is unfamiliar too.


class UnfamiliarDetector(nn.Module):
    """Marks unfamiliar pictures. A model without the tensors for more looks only at brightness."""

    def __init__(self, data: DataSummary, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.brightness_limits = brightness_limits(data)
        self.by_features, self.by_pixels = (_stored(weights, x) for x in ("features", "pixels"))

    def forward(self, pixels: Tensor, features: Tensor) -> Tensor:
        measures = brightness(pixels.permute(0, 2, 3, 1))
        marks = torch.zeros_like(measures[0], dtype=torch.bool)
        for measure, (low, high) in zip(measures, self.brightness_limits, strict=True):
            marks = marks | (measure < low) | (measure > high)
        if self.by_features and self.by_pixels:
            marks = marks | self.by_features(features, normalise=True)
            marks = marks | self.by_pixels(moments(pixels))
        return marks


def fit_detector(features: Tensor, pixel_moments: Tensor) -> dict[str, Tensor]:
    """Return the tensors to store with the weights, given the features of familiar images."""
    if len(features) < LEAST_IMAGES:
        return {}
    points, folds = F.normalize(features.nan_to_num()), torch.arange(len(features)) % _FOLDS
    directions = min(len(points) // _IMAGES_PER_DIRECTION, _MOST_DIRECTIONS)
    # The images of a fit lie closer to it than new ones do, so the limit is cross-validated.
    held_out = [
        Gaussian.fit(points[folds != fold], directions, _FEATURE_NOISE).distances(
            points[folds == fold]
        )
        for fold in range(_FOLDS)
    ]
    by_features = Gaussian.fit(points, directions, _FEATURE_NOISE)
    by_features.limit = _limit(torch.cat(held_out), _FEATURE_FALSE_ALARMS, least=points.shape[1])
    by_pixels = Gaussian.fit(pixel_moments, 2, _PIXEL_NOISE)
    distances = by_pixels.distances(pixel_moments)
    by_pixels.limit = _limit(distances, _PIXEL_FALSE_ALARMS, least=_LEAST_PIXEL_LIMIT)
    return dict(
        nn.ModuleDict({"features": by_features, "pixels": by_pixels}).state_dict(prefix=PREFIX)
    )


def moments(pixels: Tensor) -> Tensor:
    """Return the mean and the mean square of each image's pixels, as if they ran from 0 to 1."""
    axes, values = (1, 2, 3), math.prod(pixels.shape[1:])
    squares = torch.linalg.vector_norm(pixels, dim=axes).square() / values
    return torch.stack([pixels.mean(axes) / 255, squares / 255**2], dim=1)


@contextmanager
def head_inputs(network: nn.Module, plan: ModelPlan) -> Iterator[list[Tensor]]:
    """Yield a list that gets the input of the network's head, on its first call in the block."""
    found: list[Tensor] = []

    def keep(_: nn.Module, inputs: tuple[object, ...]) -> None:
        if not found and inputs and isinstance(inputs[0], Tensor):
            found.append(inputs[0])

    if plan.heads:
        head = network.get_submodule(plan.heads[0])
    else:
        layers = (each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d))
        *_, head = network, *layers
    with head.register_forward_pre_hook(keep):
        yield found


def as_features(found: list[Tensor], outputs: Tensor) -> Tensor:
    """Make a row of bounded length for each image from what `head_inputs` has found.

    A user's module may not call its head, or not with the images first. Its outputs then stand in.
    """
    if found and found[0].ndim == 1:  # A module may squeeze away the batch axis of one image.
        found = [found[0].reshape(1, -1)]
    is_usable = found and found[0].ndim > 1 and found[0].shape[0] == outputs.shape[0]
    features = (found[0] if is_usable else outputs).float()
    is_pooled = features.ndim == 4 and features.shape[1] >= _LEAST_POOLED_CHANNELS
    features = features.mean(dim=(2, 3)) if is_pooled else features.flatten(1)
    if (parts := math.ceil(features.shape[1] / _MOST_FEATURES)) > 1:
        padded = F.pad(features, (0, -features.shape[1] % parts))
        features = padded.unflatten(1, (parts, -1)).sum(dim=1)
    return features


def _limit(distances: Tensor, false_alarms: float, least: float) -> Tensor:
    """Return the distance that so many new images exceed on average, as in conformal prediction."""
    rank = min(math.ceil((len(distances) + 1) * (1 - false_alarms)), len(distances))
    return distances.kthvalue(rank).values.clamp(min=least)


def _stored(weights: Mapping[str, Tensor], name: str) -> Gaussian | None:
    prefix = f"{PREFIX}{name}."
    own = {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}
    return Gaussian(**own) if own else None
