"""A Gaussian process with a Matérn 5/2 kernel, for a few dozen points in the unit cube.

Optuna's needs PyTorch, which a search's driver starts without.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

Array = NDArray[np.float64]

# The priors are log-normal about these values, which matters while there are few points.
_LENGTH_SCALE, _VARIANCE, _NOISE = 1.0, 1.0, 0.03
_ITERATIONS, _TOLERANCE, _MOST_DEVIATIONS = 15, 1e-3, 6
_SQUARED_DISTANCE_OF_CATEGORIES = 0.5


class GaussianProcess:
    """Fits standardised `scores` at `points`, with one length scale for each coordinate."""

    def __init__(self, points: Array, scores: Array, is_categorical: list[bool]) -> None:
        self.points, self.scores, self.is_categorical = points, scores, is_categorical
        prior = np.log([*[_LENGTH_SCALE] * len(is_categorical), _VARIANCE, _NOISE])
        self.log_parameters: Array = minimize(
            _negative_log_posterior,
            prior,
            args=(prior, self._squared_distances(points, points), scores),
            jac=True,
            method="L-BFGS-B",
            bounds=[(each - _MOST_DEVIATIONS, each + _MOST_DEVIATIONS) for each in prior],
            options={"maxiter": _ITERATIONS, "ftol": _TOLERANCE},
        ).x

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of the score at each point."""
        variance, noise = np.exp(self.log_parameters[-2:])
        known = self._covariance(self.points) + noise * np.eye(len(self.points))
        across = self._covariance(points)
        weights = np.linalg.solve(known, across.T).T
        return weights @ self.scores, np.sqrt(np.maximum(variance - (weights * across).sum(1), 0))

    def expect(self, points: Array) -> None:
        """Take the predictions at these points as observed, which removes the doubt near them."""
        self.scores = np.concatenate([self.scores, self.predict(points)[0]])
        self.points = np.concatenate([self.points, points])

    def _covariance(self, points: Array) -> Array:
        return _matern(self._squared_distances(points, self.points), self.log_parameters)[0]

    def _squared_distances(self, rows: Array, columns: Array) -> Array:
        squares = (rows[:, None] - columns[None]) ** 2
        differs = (squares > 0) * _SQUARED_DISTANCE_OF_CATEGORIES
        return np.where(self.is_categorical, differs, squares)


def _matern(squared_distances: Array, log_parameters: Array) -> tuple[Array, Array]:
    """Return the covariance, and its derivative by the logarithm of each length scale."""
    scaled = squared_distances * np.exp(-2 * log_parameters[:-2])
    distance = np.sqrt(5 * scaled.sum(-1))
    decay = math.exp(log_parameters[-2]) * np.exp(-distance)
    slope = 5 / 3 * (1 + distance) * decay
    return (1 + distance + distance**2 / 3) * decay, slope[..., None] * scaled


def _negative_log_posterior(
    log_parameters: Array, prior: Array, squared_distances: Array, scores: Array
) -> tuple[float, Array]:
    """Return it up to a constant, with its gradient."""
    signal, by_length_scale = _matern(squared_distances, log_parameters)
    noise = math.exp(log_parameters[-1]) * np.eye(len(scores))
    inverse = np.linalg.inv(signal + noise)
    weights, offset = inverse @ scores, log_parameters - prior
    value = (scores @ weights + np.linalg.slogdet(signal + noise)[1] + offset @ offset) / 2
    derivatives = np.dstack([by_length_scale, signal, noise])
    return value, np.tensordot(inverse - np.outer(weights, weights), derivatives) / 2 + offset
