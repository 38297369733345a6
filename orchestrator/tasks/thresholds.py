"""Chooses the probability from which a tag or a class is given, and scores that choice."""

import numpy as np
from numpy.typing import NDArray

from orchestrator.runs.records.training import OperatingScores, Threshold
from orchestrator.runs.statistics import proportion_interval
from orchestrator.spec.train import OperatingPoint
from orchestrator.tasks.metrics import Flags, Floats

EVEN_ODDS = 0.5


def best_threshold(truths: Flags, probabilities: Floats) -> float:
    """Return the threshold with the highest F1, which is 0.5 unless another does better."""
    cuts, hits, answered = _candidates(truths, probabilities)
    return float(cuts[np.argmax(hits / (truths.sum() + answered).clip(min=1))])


def threshold_for(wanted: OperatingPoint, truths: Flags, probabilities: Floats) -> float:
    """Return the threshold that reaches the wanted recall or precision, and is best in the other.

    A threshold that only just reaches the target on these images would, on average, miss it on new
    ones. So it must hold with one more mistake. If none does, the nearest is taken.
    """
    cuts, hits, answered = _candidates(truths, probabilities)
    if wanted.recall:
        own, preferences = hits / (truths.sum() + 1), (hits, hits / answered.clip(min=1))
    else:
        own, preferences = hits / (answered + 1), (-answered, hits)
    reaches = own >= min(wanted.target, own.max())
    # The last key decides first, and of equals the first candidate is taken, which is 0.5.
    return float(cuts[np.lexsort((-np.arange(len(cuts)), *preferences, reaches))[-1]])


def operating_scores(point: Threshold, truths: Flags, answers: Flags) -> OperatingScores:
    """Return the recall and the precision of the class or tag that has the operating point."""
    hits, images, answered = (int(each.sum()) for each in (truths & answers, truths, answers))
    return OperatingScores(
        **dict(point),
        images=images,
        answers=answered,
        correct=hits,
        recall=hits / images if images else None,
        precision=hits / answered if answered else None,
        recall_interval=proportion_interval(hits, images),
        precision_interval=proportion_interval(hits, answered),
    )


def _candidates(
    truths: Flags, probabilities: Floats
) -> tuple[Floats, NDArray[np.int64], NDArray[np.int64]]:
    """List the thresholds worth trying, with the true images and all images that reach each."""
    levels = np.unique(np.nan_to_num(probabilities))
    # Halfway between two images leaves the most room for new ones on either side.
    cuts = np.concatenate([[EVEN_ODDS], (np.append(0, levels[:-1]) + levels) / 2], dtype=np.float32)
    true = np.sort(probabilities[truths])
    hits = len(true) - np.searchsorted(true, cuts)
    return cuts, hits, len(truths) - np.searchsorted(np.sort(probabilities), cuts)
