"""Fits the scaling that makes a model's probabilities honest, and measures how honest they are.

Two things keep a fit sane on little data. The targets are softened as if there had been one more
mistake (Platt, 1999), so that a validation set without any cannot justify certainty. And a weak
prior draws the fit towards leaving the outputs as they are.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from orchestrator.runs.records.training import Calibration
from orchestrator.runs.statistics import Z_95
from orchestrator.tasks.metrics import Flags, Floats

_BINS = 15
# These are the variances of the priors on the logarithm of a scale, and on a shift.
_SCALE_VARIANCE, _SHIFT_VARIANCE = 1.0, 9.0
_MOST_STEPS, _SMALLEST_STEP = 50, 1e-4
_LARGEST_LOGIT = 1e4


def fit_temperature(log_probs: Tensor, labels: Tensor) -> Calibration:
    """Fit one factor for the logits of all classes, which leaves their order as it is."""
    logits, truths = _finite(log_probs), labels.long()[:, None]
    own = logits.gather(1, truths)[:, 0]
    best_other = logits.scatter(1, truths, -_LARGEST_LOGIT).amax(dim=1)
    targets = own.lerp(best_other, 1 / (len(labels) + 2))

    def newton_step(log_scale: Tensor) -> Tensor:
        scale = log_scale.exp()
        probabilities = (logits * scale).softmax(dim=1)
        means = (probabilities * logits).sum(dim=1)
        slope = scale * (means - targets).sum()
        curvature = scale**2 * (probabilities * (logits - means[:, None]).square()).sum()
        curvature += slope.clamp(min=0) + 1 / _SCALE_VARIANCE
        return (slope + log_scale / _SCALE_VARIANCE) / curvature

    return Calibration(scales=_minimise(newton_step, torch.zeros(1, 1)).exp()[0].tolist())


def fit_platt(logits: Tensor, labels: Tensor) -> Calibration:
    """Fit a factor and a shift for the logit of each tag."""
    logits, truths = _finite(logits).T, labels.bool().T
    present, absent = truths.sum(dim=1, keepdim=True), (~truths).sum(dim=1, keepdim=True)
    targets = torch.where(truths, (present + 1) / (present + 2), 1 / (absent + 2))
    # A tag that all of these images have, or none, is left as it is.
    weights = (present > 0) & (absent > 0)
    prior = 1 / torch.tensor([_SCALE_VARIANCE, _SHIFT_VARIANCE])

    def newton_step(parameters: Tensor) -> Tensor:
        scaled = logits * parameters[:, :1].exp()
        probabilities = (scaled + parameters[:, 1:]).sigmoid()
        derivatives = torch.stack([scaled, torch.ones_like(scaled)], dim=1) * weights[:, None]
        slopes = (derivatives * (probabilities - targets)[:, None]).sum(dim=2)
        variances = probabilities * (1 - probabilities)
        curvature = (derivatives * variances[:, None]) @ derivatives.mT + prior.diag()
        curvature[:, 0, 0] += slopes[:, 0].clamp(min=0)
        step: Tensor = torch.linalg.solve(
            curvature.double(), (slopes + parameters * prior).double()
        )
        return step.float()

    log_scales, shifts = _minimise(newton_step, torch.zeros(len(logits), 2)).T
    return Calibration(scales=log_scales.exp().tolist(), shifts=shifts.tolist())


def calibrated(logits: Tensor, calibration: Calibration) -> Tensor:
    """Return the logits whose softmax or sigmoid gives the calibrated probabilities."""
    return logits * logits.new_tensor(calibration.scales) + logits.new_tensor(calibration.shifts)


def calibration_error(truths: Flags, probabilities: Floats) -> tuple[float, tuple[float, float]]:
    """Return the expected calibration error over 15 equal bins, and its 95% interval.

    Both arguments have a row for each image, and the error is the mean over their columns.
    """
    bins = (np.nan_to_num(probabilities) * _BINS).astype(np.int64).clip(0, _BINS - 1)
    bins += _BINS * np.arange(truths.shape[1])
    residuals = np.nan_to_num(probabilities.astype(np.float64) - truths) / truths.size
    gaps = np.bincount(bins.ravel(), residuals.ravel())
    error = float(np.abs(gaps).sum())
    influences = (np.sign(gaps)[bins] * residuals).sum(axis=1)
    margin = Z_95 * float(influences.std()) * math.sqrt(len(truths))
    # Chance leaves a gap in every bin, so even a perfect model measures about this much.
    noise = float(np.sqrt(np.bincount(bins.ravel(), residuals.ravel() ** 2) * 2 / math.pi).sum())
    return error, (max(error - noise - margin, 0), min(error + margin, 1))


def _minimise(newton_step: Callable[[Tensor], Tensor], parameters: Tensor) -> Tensor:
    """Run Newton's method on each row. Importing a library's solver takes longer than the fit."""
    longest, earlier = torch.ones(len(parameters), 1), torch.zeros_like(parameters)
    for _ in range(_MOST_STEPS):
        step = newton_step(parameters)
        # Far from the minimum a full step overshoots, so the limit halves whenever it turns back.
        longest = torch.where((step * earlier).sum(dim=1, keepdim=True) < 0, longest / 2, longest)
        earlier = step / (step.norm(dim=1, keepdim=True) / longest).clamp(min=1)
        parameters = parameters - earlier
        if earlier.abs().max() < _SMALLEST_STEP:
            break
    return parameters


def _finite(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
