"""Every band reaches the head of a pretrained backbone."""

import numpy as np
import pytest
import torch
from helpers import digits, stored_validation, tiny

from orchestrator import submit
from orchestrator.data.scaling import PixelScaler
from orchestrator.models.band_groups import grouping_matrix
from orchestrator.models.build import build_network, initialise
from orchestrator.models.plan import group_count, plan_model
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.model import ModelSpec


def digits_in(band, bands):
    """One band shows a 0 or a 1, and the others are the same in all images."""
    images, labels = digits(200, 2)
    values = np.tile(np.moveaxis(images[:bands], 0, 2), (len(images), 1, 1, 1))
    values[..., band - 1] = images // 2 + 20
    np.savez(path := f"{bands}.npz", x=values, y=labels)
    return {"source": "npz", "path": path, "validation": 0.2, "test_share": 0.2}


def run_of(model, data):
    return submit(
        tiny({"model": model, "data": data, "train.optimizer.lr": 1e-3, "train.precision": "fp32"})
    )


@pytest.mark.parametrize("bands", [2, 4, 5, 13, 14, 17, 18, 19, 256])
def test_each_band_is_in_a_group(bands):
    matrix = grouping_matrix(bands)
    assert matrix.shape == (3 * group_count(bands), bands)
    assert torch.allclose(matrix.sum(dim=1), torch.tensor(1.0))
    assert torch.linalg.matrix_rank(matrix) == min(bands, 18)
    assert matrix.sum(dim=0).min() > 0


@pytest.mark.parametrize("backbone", ["squeezenet1_1", "mobilenet_v3_small", "timm/test_convnext"])
def test_an_image_is_scored_by_its_own_bands(backbone):
    plan = plan_model(ModelSpec(backbone=backbone, pretrained=False, input_size=32), (7, 16, 16), 5)
    initialise(network := build_network(plan, torch.device("cpu")), plan, seed=0)
    images = torch.rand(3, 7, 16, 16, generator=torch.Generator().manual_seed(0))
    network.eval()(images.requires_grad_())[1].sum().backward()
    assert (images.grad.abs().amax(dim=(2, 3)) > 0).tolist() == [
        [False] * 7,
        [True] * 7,
        [False] * 7,
    ]


@pytest.mark.parametrize(
    ("band", "bands", "options"),
    [
        (4, 4, {}),
        (2, 2, {"trainable_blocks": 0}),
        (7, 7, {"trainable_blocks": 1}),
        (7, 13, {"trainable_blocks": 0}),
    ],
)
def test_a_class_that_shows_in_one_band_is_learnt(pretrained, band, bands, options):
    result = (run := run_of(pretrained | options, digits_in(band, bands))).result
    assert result.test.accuracy >= 0.8
    # The stored model runs on pixels, where training may have run on cached features.
    loss = stored_validation(RunFolder(run.path)).loss
    assert loss == pytest.approx(result.validation.loss, abs=1e-3)


def test_a_run_goes_on_from_one_with_other_bands(pretrained):
    earlier = run_of(pretrained, digits_in(1, 3))
    for _ in range(2):
        earlier = run_of({"from_run": str(earlier.path)}, digits_in(4, 4))
        assert earlier.result.validation.accuracy >= 0.8


def test_bands_are_scaled_to_what_the_backbone_knows():
    scaler = PixelScaler("auto", [0.1, 0.8], [0.01, 0.2], ([0.0] * 3, [1.0] * 3))
    pixels = torch.tensor([[0.1, 0.8], [0.11, 1.0]])[..., None, None] * 255
    assert scaler(pixels).flatten().tolist() == pytest.approx([0.449] * 2 + [0.675] * 2, abs=1e-4)
