"""Each metric equals its definition, and its interval holds the true value 95% of the time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.runs.records.data import TargetScaling
from orchestrator.tasks import metrics
from orchestrator.tasks.base import Batch
from orchestrator.tasks.multiclass import Multiclass
from orchestrator.tasks.multilabel import Multilabel, best_threshold
from orchestrator.tasks.regression import Regression

# Few levels make many ties.
SCORED = st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=2, max_size=30).filter(
    lambda rows: len({truth for truth, _ in rows}) == 2
)


def columns(rows):
    truths, levels = zip(*rows, strict=True)
    return np.array(truths), (np.array(levels, np.float32) + 0.25) / 6


def scores_of(task, logits, labels):
    accumulator = task.metrics(torch.device("cpu"))
    for batch in torch.arange(len(labels)).split(70):
        accumulator.update(task.average([logits[batch]]), labels[batch])
    return accumulator.compute(lambda x: x, lambda x: x)


@given(SCORED)
def test_auc_and_average_precision_follow_their_definitions(rows):
    truths, scores = columns(rows)
    wins = [
        (true > false) + (true == false) / 2 for true in scores[truths] for false in scores[~truths]
    ]
    assert metrics.auc(truths, scores).value == pytest.approx(np.mean(wins))
    precisions = [truths[scores >= each].mean() for each in scores[truths]]
    assert metrics.average_precision(truths, scores).value == pytest.approx(np.mean(precisions))


@given(SCORED)
def test_no_threshold_has_a_higher_f1_than_the_chosen_one(rows):
    truths, scores = columns(rows)
    best = max(metrics.f1(truths, scores >= each).value for each in scores)
    assert metrics.f1(truths, scores >= best_threshold(truths, scores)).value == pytest.approx(best)


def test_a_threshold_stays_at_a_half_without_a_reason_to_move():
    scores = np.float32([0.1, 0.45, 0.9])
    assert best_threshold(np.array([False, False, True]), scores) == 0.5
    assert best_threshold(np.array([False, False, False]), scores) == 0.5
    assert best_threshold(np.array([False, True, True]), scores) == pytest.approx(0.275)


def test_macro_f1_weighs_each_class_that_occurs_alike():
    labels, answers = torch.tensor([0, 0, 0, 0, 1, 2]), torch.tensor([0, 0, 0, 1, 1, 0])
    scores = scores_of(Multiclass([1] * 4), F.one_hot(answers, 4).float(), labels)
    assert scores.metrics["f1"] == pytest.approx((6 / 8 + 2 / 3 + 0) / 3)


def test_auc_of_very_many_classes_is_computed_only_when_it_chooses_the_model():
    logits, labels = torch.eye(101), torch.arange(101)
    assert "auc" not in scores_of(Multiclass([1] * 101), logits, labels).metrics
    assert scores_of(Multiclass([1] * 101, needs_auc=True), logits, labels).metrics["auc"] == 1


def test_regression_is_scored_in_the_labels_own_units():
    task = Regression(TargetScaling(mean=[100], std=[10]))
    labels = torch.tensor([[90.0], [100], [140]], dtype=torch.float64)
    scores = scores_of(task, torch.tensor([[-1.0], [0.3], [3.4]]), labels)
    assert scores.metrics == pytest.approx({"mae": 3, "rmse": 15**0.5, "r2": 1 - 45 / 1400})
    assert scores.baselines == pytest.approx({"mae": 50 / 3, "rmse": (1400 / 3) ** 0.5, "r2": 0})
    assert scores.loss == pytest.approx(0.15)


def test_the_loss_of_tags_is_pytorchs_with_a_weight_on_each_present_tag():
    generator = torch.Generator().manual_seed(0)
    logits, labels = (
        torch.randn(6, 2, generator=generator),
        torch.rand(6, 2, generator=generator) > 0.5,
    )
    task = Multilabel([0.5, 0.5], smoothing=0.2, positive_weights=[1.0, 3.0])
    loss, plain, _ = task.loss(logits, Batch(logits, labels, task.encode(labels), 6), 1 / 6)
    weighted = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 3]))
    assert loss.item() == pytest.approx(weighted(logits, labels * 0.8 + 0.1).item())
    assert plain / 6 == pytest.approx(
        F.binary_cross_entropy_with_logits(logits, labels.float()).item()
    )


def sampled_scores(kind, images, generator):
    noise = torch.randn(images, 3, generator=generator)
    if kind == "multiclass":
        labels = torch.multinomial(torch.tensor([6.0, 3, 1]), images, True, generator=generator)
        return scores_of(Multiclass([1] * 3), noise + 2 * F.one_hot(labels, 3), labels)
    if kind == "multilabel":
        labels = torch.rand(images, 3, generator=generator) < torch.tensor([0.15, 0.4, 0.8])
        return scores_of(Multilabel([0.5] * 3, thresholds=[0.7] * 3), noise + 2 * labels, labels)
    labels = torch.randn(images, 3, generator=generator).double()
    task = Regression(TargetScaling(mean=[0] * 3, std=[1] * 3))
    return scores_of(task, labels.float() + noise / 2, labels)


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression"])
def test_the_intervals_hold_the_true_score_as_often_as_they_claim(kind):
    generator = torch.Generator().manual_seed(0)
    true = sampled_scores(kind, 60_000, generator).metrics
    samples = [sampled_scores(kind, 200, generator).intervals for _ in range(300)]
    for metric, value in true.items():
        held = np.mean([each[metric][0] <= value <= each[metric][1] for each in samples])
        assert 0.91 <= held < 1, metric


def test_a_perfect_score_on_few_images_is_not_called_certain():
    labels = torch.eye(2).repeat(10, 1).bool()
    scores = scores_of(Multilabel([0.5, 0.5]), labels * 8.0 - 4, labels)
    assert scores.metrics == {"mean_average_precision": 1, "f1": 1, "auc": 1}
    assert all(low < 0.9 for low, _ in scores.intervals.values())


def test_tags_with_one_image_each_are_judged_with_their_luck_in_mind():
    generator, labels = torch.Generator().manual_seed(0), torch.eye(40)[:, :4].bool()
    guesses = [
        scores_of(Multilabel([0.5] * 4), torch.randn(40, 4, generator=generator), labels)
        for _ in range(300)
    ]
    precisions = [each.metrics["mean_average_precision"] for each in guesses]
    assert guesses[0].baselines["mean_average_precision"] == pytest.approx(
        np.mean(precisions), rel=0.1
    )
    assert np.mean([each.intervals["auc"][0] > 0.5 for each in guesses]) < 0.05
