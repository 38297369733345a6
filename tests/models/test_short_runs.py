"""The identity initialisation, and flips that alternate."""

import numpy as np
import torch
from helpers import make_trainer

from orchestrator.data.augment import draw
from orchestrator.spec.data import Flip

LAYERS = [{"conv": 8}, "gelu", {"conv": {"filters": 12, "init": "identity"}}, {"dense": "classes"}]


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
