"""Random crops show pictures sharp and undistorted, and added pictures leave the others' splits."""

import pytest
import torch
from painted import dataset_at, paint, rows_of, save, spec_for
from PIL import Image, ImageDraw

from orchestrator import check
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.scaling import PixelScaler
from orchestrator.spec.data import Crop


@pytest.mark.parametrize("size", [(180, 120), (100, 200), (150, 150)])
def test_a_circle_is_round_in_every_crop(size):
    for index in range(12):
        picture, (x, y) = Image.new("L", size, index), (each // 2 for each in size)
        ImageDraw.Draw(picture).ellipse((x - 12, y - 12, x + 12, y + 12), fill=255)
        save(f"data/{index % 2}/{index}.png", picture)
    train = dataset_at(size=96, near_copies=False).train
    unit, crop = PixelScaler("unit", [0], [1]), Crop(area=0.5, aspect=1)
    recipe = BatchRecipe(99, [crop], unit, torch.float32, lambda labels: labels[:, None])
    (batch,) = BatchLoader(train, torch.device("cpu")).shuffled(recipe, (0,))
    circles = batch.images[:, 0] > 0.5
    heights, widths = circles.any(dim=2).sum(dim=1), circles.any(dim=1).sum(dim=1)
    is_whole = ~circles[:, [0, -1]].any(dim=(1, 2)) & ~circles[..., [0, -1]].any(dim=(1, 2))
    assert is_whole.sum() >= 5
    assert (heights - widths)[is_whole].abs().max() <= 2


def test_pictures_are_decoded_large_enough_for_the_smallest_crop():
    for index in range(12):
        save(f"data/{index % 2}/{index}.png", Image.new("L", (300, 300), 20 * index))
    model = {"backbone": "timm/test_resnet", "pretrained": False, "input_size": 64}
    spec = {**spec_for(), "model": model}
    assert check(spec).data.shape == (1, 64, 64)
    assert check(spec, overrides={"data.augment": [{"crop": 0.5}]}).data.shape == (1, 91, 91)


def test_pictures_keep_their_splits_when_others_are_added():
    paint("data/{}", count=100)
    before = rows_of(dataset_at())
    paint("data/{}", count=105)
    now = rows_of(dataset_at())
    assert sum(now[name] != place for name, place in before.items()) <= 6
