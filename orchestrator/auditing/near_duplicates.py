"""Finds images of the same thing, such as a crop, a mirror image or a second shot.

Two images are near duplicates if their features are much closer to each other than to the images
around them. No fixed distance would do, since machine parts are all more alike than photos are.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.decoding import OnProgress
from orchestrator.data.duplicates import connected
from orchestrator.data.images import Indices, Labels
from orchestrator.data.sampling import strata

# A pair's distance must be under this fraction of their distances to their 32nd neighbours.
_MOST_RELATIVE_DISTANCE, _NEIGHBOURS = 0.65, 32
# Small grey images have few details, so different ones come closer to each other than photos do.
_MOST_FOR_DIGITS = 0.45
_LEAST_NEIGHBOURS = 4
_MOST_DIMENSIONS = 384
# Equal images may be this far apart in fp32.
_ROUNDING = 0.01
_BLOCK_VALUES = 1 << 23


def find_pairs(
    features: Tensor, labels: Labels, on_progress: OnProgress, *, like_digits: bool = False
) -> Indices:
    """Return the two images of each pair of near duplicates as a column, the closest first."""
    points, count = _whitened(features), len(features)
    distances = torch.empty(count, max(1, min(_NEIGHBOURS, count // 2)))
    neighbours = torch.empty_like(distances, dtype=torch.int64)
    for block in torch.arange(count).split(max(1, _BLOCK_VALUES // count)):
        cosines = points[block] @ points.T
        cosines[torch.arange(len(block)), block] = -1  # An image is not its own neighbour.
        nearest, neighbours[block] = cosines.topk(distances.shape[1])
        distances[block] = (2 - 2 * nearest).clamp(min=0).sqrt()
        on_progress("Looking for near duplicates", int(block[-1]) + 1, count)
    # A small class is measured against its own images, or all of it might pass for one thing.
    classes = strata(labels)
    ranks = (np.bincount(classes)[classes] // 2).clip(_LEAST_NEIGHBOURS, distances.shape[1])
    radii = distances[np.arange(count), ranks - 1].clamp(min=_ROUNDING)
    relative = 2 * distances / (radii[:, None] + radii[neighbours])
    is_near = relative < (_MOST_FOR_DIGITS if like_digits else _MOST_RELATIVE_DISTANCE)
    pairs = torch.stack([is_near.nonzero()[:, 0], neighbours[is_near]])
    return pairs[:, relative[is_near].argsort(stable=True)].numpy()


def sets_across_splits(pairs: Indices, splits: Indices) -> list[list[int]]:
    """Join the pairs whose images lie in different splits into sets, in the order of the pairs."""
    crossing = pairs[:, splits[pairs[0]] != splits[pairs[1]]]
    lowest, sets = connected(len(splits), crossing), dict[int, list[int]]()
    for image in dict.fromkeys(crossing.T.ravel().tolist()):
        sets.setdefault(lowest[image], []).append(image)
    return list(sets.values())


def joined_groups(groups: Indices, pairs: Indices) -> Indices:
    """Return the groups after merging any two that a pair links."""
    return np.asarray(connected(int(groups.max()) + 1, groups[pairs])[groups])


def _whitened(features: Tensor) -> Tensor:
    """Weaken what many images share, such as their class, so that each one's details count."""
    centred = features - features.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    variances, axes = variances[-_MOST_DIMENSIONS:].clamp(min=0), axes[:, -_MOST_DIMENSIONS:]
    # Among few images, the difference within one pair is an axis itself, and must stay small.
    floor = variances.sum() * (0.1 / len(variances) + 1 / len(centred)) + 1e-12
    return F.normalize(centred @ (axes / (variances + floor).sqrt()))
