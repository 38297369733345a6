"""Calibration and thresholds are right on outputs whose true probabilities are known."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_expit

from orchestrator.spec.train import OperatingPoint
from orchestrator.tasks.calibration import calibrated, calibration_error, fit_platt, fit_temperature
from orchestrator.tasks.thresholds import threshold_for


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("scale", [0.05, 0.4, 1, 3, 30])
def test_the_true_temperature_is_found(scale):
    logits = 2 * torch.randn(5000, 4, generator=(generator := seeded()))
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    (found,) = fit_temperature((logits / scale).log_softmax(1), labels).scales
    assert found == pytest.approx(scale, rel=0.06)


def test_each_tag_gets_the_optimum_that_scipy_finds():
    true = 3 * torch.randn(300, 4, generator=(generator := seeded())) - 2
    labels = torch.rand(300, 4, generator=generator) < true.sigmoid()
    logits = true * torch.tensor([1, 8, 0.1, -1]) + torch.tensor([3, 0, 0, 0])
    fit = fit_platt(logits, labels)
    for tag, (own, truths) in enumerate(
        zip(logits.T.double().numpy(), labels.T.numpy(), strict=True)
    ):
        targets = np.where(truths, 1 - 1 / (truths.sum() + 2), 1 / ((~truths).sum() + 2))

        def loss(x, own=own, targets=targets):
            z = np.exp(x[0]) * own + x[1]
            return x @ (x / [2, 18]) - targets @ log_expit(z) - (1 - targets) @ log_expit(-z)

        best = minimize(loss, [0, 0], method="Nelder-Mead").x
        assert [np.log(fit.scales[tag]), fit.shifts[tag]] == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("images", [1, 4, 30, 1000])
@pytest.mark.parametrize("margin", [1, 10, 200])
def test_a_validation_set_without_mistakes_gives_no_certainty(images, margin):
    labels = torch.arange(images) % 3
    outputs = (margin * torch.eye(3)[labels]).log_softmax(1)
    probabilities = calibrated(outputs, fit_temperature(outputs, labels)).softmax(1)
    assert probabilities.argmax(1).equal(labels)
    assert probabilities.max() > 0.55
    if images >= 30:  # Fewer are outweighed by the prior.
        assert 0.8 < probabilities.max() < 1 - 0.2 / images


def test_useless_and_broken_outputs_keep_their_order():
    labels = torch.arange(40) % 2
    always_wrong = (5 * torch.eye(2)[1 - labels]).log_softmax(1)
    assert 0 < fit_temperature(always_wrong, labels).scales[0] < 0.1
    for value in (0, torch.nan, -torch.inf):
        assert 0 < fit_temperature(torch.full((40, 2), float(value)), labels).scales[0] < 2


def test_a_tag_that_all_images_have_or_none_is_left_alone():
    fit = fit_platt(torch.randn(20, 2, generator=seeded()), torch.tensor([[0, 1]] * 20))
    assert (fit.scales, fit.shifts) == ([1, 1], [0, 0])


def test_the_calibration_error_is_the_gap_within_bins():
    confidences = np.repeat([0.9, 0.62], [3000, 1000])[:, None]
    is_right = np.repeat([True, False, True, False], [2400, 600, 700, 300])[:, None]
    error, (low, high) = calibration_error(is_right, confidences)
    assert error == pytest.approx(0.75 * 0.1 + 0.25 * 0.08)
    assert 0.06 < low < error < high < 0.12


def test_the_interval_of_a_calibrated_model_reaches_zero():
    generator = np.random.default_rng(0)
    confidences = generator.uniform(0.5, 1, (500, 1))
    error, (low, _) = calibration_error(generator.random((500, 1)) < confidences, confidences)
    assert (error > 0.01, low) == (True, 0)


@pytest.mark.parametrize("measure", ["recall", "precision"])
def test_a_threshold_reaches_its_target_on_new_images_on_average(measure):
    generator, wanted = np.random.default_rng(0), OperatingPoint(label="a", **{measure: 0.9})

    def sample(count):
        truths = generator.random(count) < 0.3
        return truths, np.float32(1 / (1 + np.exp(1 - 2.5 * truths - generator.normal(size=count))))

    truths, probabilities = sample(20_000)
    reached = []
    for _ in range(100):
        answers = probabilities >= threshold_for(wanted, *sample(200))
        reached.append((truths & answers).sum() / (truths if wanted.recall else answers).sum())
    assert 0.89 < np.mean(reached) < 0.93


def test_a_threshold_gives_up_nothing_that_is_free():
    truths, probabilities = np.arange(200) >= 100, np.linspace(0, 0.4, 200, dtype=np.float32)
    for target in ({"recall": 0.5}, {"precision": 1}, {"recall": 1}):
        threshold = threshold_for(OperatingPoint(label="a", **target), truths, probabilities)
        assert ((probabilities >= threshold) == truths).all()
