"""Predicts each image's label with a model that was fitted without that image.

The model is kernel ridge regression with an RBF kernel, in the Nystroem approximation. It suits
classes, tags and numbers alike, and a few wrong labels hardly move it. Its fit needs only sums over
the images, so all folds and penalties together cost little more than one fit.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import Indices
from orchestrator.data.sampling import shuffled

_MOST_LANDMARKS = 3_000
_PENALTIES = (0.03, 0.3, 1.0, 3.0)
# These keep the matrices positive definite despite rounding, also where landmarks are copies.
_JITTER, _LEAST_PENALTY_PER_IMAGE = 1e-3, 4e-7
_BLOCK_IMAGES = 2_048


def predict_out_of_fold(
    features: Tensor, targets: Tensor, folds: Indices, on_progress: OnProgress
) -> Tensor:
    """Return a row like its `targets` for each image, from a fit to all other folds."""
    kernel, done = _Kernel(features), 0
    members = [torch.from_numpy(np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    grams = torch.zeros(len(members), kernel.size, kernel.size)
    moments = torch.zeros(len(members), kernel.size, targets.shape[1])
    for rows, gram, moment in zip(members, grams, moments, strict=True):
        for block in rows.split(_BLOCK_IMAGES):
            mapped = kernel.mapped(features[block])
            gram.addmm_(mapped.T, mapped)
            moment.addmm_(mapped.T, targets[block])
            on_progress("Checking labels", done := done + len(block), len(features))
    # One penalty serves all folds, so no single label has a say in its own prediction's.
    _, weights = min(_fits(grams, moments), key=lambda fit: fit[0])
    predictions = torch.empty_like(targets)
    for rows, own_weights in zip(members, weights, strict=True):
        coefficients = torch.linalg.solve_triangular(kernel.root, own_weights, upper=True)
        for block in rows.split(_BLOCK_IMAGES):
            predictions[block] = kernel.similarities(features[block]) @ coefficients
    return predictions


def _fits(grams: Tensor, moments: Tensor) -> Iterator[tuple[float, list[Tensor]]]:
    """Yield each penalty's held-out squared error, less a constant, and the folds' weights."""
    all_grams, all_moments = grams.sum(dim=0), moments.sum(dim=0)
    least = _LEAST_PENALTY_PER_IMAGE * float(all_grams.trace())
    for penalty in {max(each, least) for each in _PENALTIES}:
        error, weights = 0.0, []
        for gram, moment in zip(grams, moments, strict=True):
            system = all_grams - gram
            system.diagonal().add_(penalty)
            solution = torch.cholesky_solve(all_moments - moment, torch.linalg.cholesky(system))
            error += float((solution * (gram @ solution - 2 * moment)).sum())
            weights.append(solution)
        yield error, weights


class _Kernel:
    """Compares images with the landmarks, which are some images chosen without their labels."""

    def __init__(self, features: Tensor) -> None:
        self.size = min(len(features), _MOST_LANDMARKS)
        landmarks = features[shuffled(len(features), 0)[: self.size]]
        self.mean = landmarks.mean(dim=0)
        self.landmarks = landmarks - self.mean
        # The kernel's width is the mean squared distance between two images.
        self.width = (2 * self.landmarks.square().sum(dim=1).mean()).clamp(min=1e-12)
        matrix = self.similarities(landmarks) + _JITTER * torch.eye(self.size)
        self.root = torch.linalg.cholesky(matrix.double(), upper=True).float()

    def similarities(self, features: Tensor) -> Tensor:
        """Return the kernel's value for each image and each landmark."""
        return torch.cdist(features - self.mean, self.landmarks).square_().div_(-self.width).exp_()

    def mapped(self, features: Tensor) -> Tensor:
        """Return vectors whose dot products are about the kernel's values."""
        similarities = self.similarities(features)
        mapped: Tensor = torch.linalg.solve_triangular(
            self.root, similarities, upper=True, left=False
        )
        return mapped
