"""Patch whitening, the identity initialisation, and flips that alternate."""

import numpy as np
import pytest
import torch
from helpers import make_trainer, tiny

from orchestrator import InputError, check, submit
from orchestrator.data.augment import draw
from orchestrator.spec.data import Flip

LAYERS = ["whiten", "gelu", {"conv": {"filters": 12, "init": "identity"}}, {"dense": "classes"}]


def test_whitened_patches_are_uncorrelated_and_have_unit_variance():
    trainer = make_trainer({"model.layers": LAYERS})
    images = torch.cat([batch.images for batch in trainer.loader(1, 0)])
    components, negated = trainer.model[0](images).transpose(0, 1).flatten(1).chunk(2)
    torch.testing.assert_close(negated, -components)
    covariance = components @ components.T / components.shape[1]
    torch.testing.assert_close(covariance, torch.eye(4), atol=0.03, rtol=0)


def test_the_fitted_filters_are_stored_with_the_model():
    run = submit(tiny({"model.layers": LAYERS, "data.test": True, "train.optimizer.lr": 0.003}))
    assert run.result.test.accuracy > 0.75
    assert run.evaluate() == run.result.test


def test_whitening_is_refused_after_another_layer():
    with pytest.raises(InputError, match="it must be the first layer"):
        check(tiny({"model.layers": LAYERS[::-1][1:] + LAYERS[-1:]}))


def test_an_identity_convolution_starts_by_repeating_its_input():
    features = torch.randn(2, 8, 5, 5)
    output = make_trainer({"model.layers": LAYERS}).model[2](features)
    torch.testing.assert_close(output[:, :8], features[..., 1:-1, 1:-1])
    assert output[:, 8:].std() > 0.1


def test_each_image_is_mirrored_in_every_second_epoch():
    first, second, third = (
        draw([Flip(alternate=True)], 200, (0, epoch, 1))[:, 0, 0] < 0.5 for epoch in (1, 2, 3)
    )
    assert np.array_equal(first, ~second)
    assert np.array_equal(first, third)
    assert 70 < first.sum() < 130
