"""A gap counts as real only if it is, and pairing finds gaps that two intervals would hide."""

import numpy as np
import pytest
from scipy import stats

from orchestrator.runs.paired import Observation, paired_gap
from orchestrator.runs.records.training import Scores
from orchestrator.runs.statistics import is_within_noise


def observed(wrong, seed=0, split="one", *, is_recorded=True):
    scores = Scores(accuracy=1 - np.mean(wrong), loss=1, count=len(wrong))
    mistakes = np.flatnonzero(wrong).tolist() if is_recorded else None
    return Observation(scores, seed, split, 4 * len(wrong), mistakes)


def simulated(random, design, extra_errors):
    """Two specs fail on the same hard images, and each also has quirks and luck of its own."""
    hard, *quirks = random.random((3, 1000)) < [[0.1], [0.02], [0.02 + extra_errors]]
    sides = [], []
    for index in range(1 if design == "images" else 5):
        if design == "folds":
            rates = [[random.uniform(0.05, 0.2)], [0.02], [0.02 + extra_errors]]
            hard, *quirks = random.random((3, 1000)) < rates
        for side, own in zip(sides, quirks, strict=True):
            wrong = hard | own | (random.random(1000) < 0.005)
            side.append(observed(wrong, index * (design == "seeds"), index * (design == "folds")))
    return sides


@pytest.mark.parametrize("design", ["images", "seeds", "folds"])
def test_equal_specs_are_rarely_called_different_and_a_gap_is_found(design):
    random = np.random.default_rng(0)

    def called_real(extra_errors):
        gaps = [
            paired_gap(*simulated(random, design, extra_errors), "accuracy") for _ in range(200)
        ]
        assert {each.paired_by for each in gaps} == {design}
        return np.mean([each.is_real for each in gaps])

    assert called_real(0) <= 0.07
    assert called_real(0.04) >= 0.9


def test_pairing_finds_a_gap_that_the_two_intervals_hide():
    best, other = (observed(np.arange(1000) < count) for count in (100, 115))
    assert is_within_noise(best.scores, other.scores)
    assert paired_gap([best], [other], "accuracy").is_real


@pytest.mark.parametrize("is_recorded", [True, False])
def test_seeds_that_agree_on_a_gap_of_two_images_prove_nothing(is_recorded):
    best, other = (
        [observed(np.arange(500) < count, seed, is_recorded=is_recorded) for seed in range(10)]
        for count in (20, 22)
    )
    assert not paired_gap(best, other, "accuracy").is_real


def test_folds_get_the_corrected_t_interval():
    ours, theirs = np.array([[50, 80, 65, 90, 70], [70, 85, 95, 99, 110]])
    sides = [
        [observed(np.arange(1000) < n, split=i, is_recorded=False) for i, n in enumerate(each)]
        for each in (ours, theirs)
    ]
    gaps = (theirs - ours) / 1000
    expected = stats.t.interval(0.95, 4, gaps.mean(), gaps.std(ddof=1) * (1 / 5 + 1 / 4) ** 0.5)
    assert paired_gap(*sides, "accuracy").interval == pytest.approx(expected)
    assert paired_gap(sides[0][:2], sides[1][2:], "accuracy") is None
