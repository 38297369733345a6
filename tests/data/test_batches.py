"""Splits, batches, scaling and augmentation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.augment import augment, draw, views_of
from orchestrator.data.dataset import Split, load_dataset, summarise
from orchestrator.data.images import LabelledImages
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.sampling import batch_sizes, shuffled, stratified_split
from orchestrator.data.scaling import PixelScaler
from orchestrator.spec.data import (
    DataSpec,
    Erase,
    Flip,
    Mix,
    Rotate,
    Scale,
    ShiftedViews,
    Translate,
)

UNIT = PixelScaler("unit", [0], [1])


def numbered(count, channels=1):
    """Random images, each with its own number as its label."""
    images = np.random.default_rng(0).integers(0, 200, (count, 6, 8, channels), np.uint8)
    return Split(LabelledImages(images, np.arange(count)), np.arange(count))


def feed(split, rank=0, workers=1):
    return BatchLoader(split, torch.device("cpu"), rank, workers)


def preparation(batch_size, transforms=(), classes=80):
    return BatchRecipe(batch_size, transforms, UNIT, torch.float32, torch.eye(classes).__getitem__)


def changed(image, transform, count=200):
    draws = torch.from_numpy(draw([transform], count, key=[0]))
    return augment(image.expand(count, 1, -1, -1), [transform], draws)[:, 0]


def centres(images):
    """Of the ink, relative to the middle of the image."""
    rows, columns = (torch.arange(side) - (side - 1) / 2 for side in images.shape[1:])
    ink = images.sum((1, 2))
    return images.sum(2) @ rows / ink, images.sum(1) @ columns / ink


@given(st.lists(st.integers(1, 300), min_size=2, max_size=8), st.floats(0.01, 0.5))
def test_the_split_of_sorted_data_is_stratified_and_whole(sizes, share):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    count = min(round(len(labels) * share), len(labels) - len(sizes))
    kept, held = stratified_split(labels, count, seed=0)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(held) == count
    assert set(labels[kept]) == set(labels)
    expected = np.array(sizes) * count / len(labels)
    assert (
        np.abs(np.bincount(labels[held], minlength=len(sizes)) - expected).max() <= len(sizes) / 2
    )


def test_the_order_that_stored_runs_rely_on_does_not_change():
    assert shuffled(8, 0).tolist() == [2, 4, 7, 5, 0, 6, 3, 1]
    assert stratified_split(np.arange(20) % 2, 4, seed=0)[1].tolist() == [2, 9, 16, 19]


@given(st.integers(1, 500), st.integers(1, 70))
def test_no_batch_is_too_large_or_needlessly_small(count, batch_size):
    sizes = batch_sizes(count, batch_size)
    assert sum(sizes) == count
    assert min(count, (batch_size + 1) // 2) <= min(sizes) <= max(sizes) <= batch_size


@given(st.integers(1, 80), st.integers(1, 20), st.integers(1, 4))
def test_workers_share_out_the_very_batches_that_one_worker_gets(count, batch_size, workers):
    transforms = [Rotate(), Erase(), Mix(kind="mixup"), Mix(kind="cutmix")]
    split, options = numbered(count), (preparation(batch_size, transforms), (0, 1))
    alone = list(feed(split).shuffled(*options))
    shared = zip(*(feed(split, r, workers).shuffled(*options) for r in range(workers)), strict=True)
    for whole, parts in zip(alone, shared, strict=True):
        for field in range(3):
            torch.testing.assert_close(whole[field], torch.cat([part[field] for part in parts]))
        assert {part.total for part in parts} == {len(whole.labels)}
    evaluated = [b for rank in range(workers) for b in feed(split, rank, workers).in_order(7)]
    for batches in (alone, evaluated):
        assert sorted(torch.cat([batch[1] for batch in batches]).tolist()) == list(range(count))


def test_each_epoch_has_its_own_order():
    batches = (next(feed(numbered(50)).shuffled(preparation(50), (0, e))) for e in (1, 2))
    assert not torch.equal(*(batch.labels for batch in batches))


@pytest.mark.parametrize("scaling", ["unit", "center", "standardize"])
def test_scaling_uses_each_channels_statistics(scaling):
    split = numbered(30, channels=3)
    split.pool.images[..., 1] //= 4
    summary = summarise(replace(load_dataset(DataSpec(source="mnist")), train=split))
    ((pixels, _),) = feed(split).in_order(30)
    scaled = PixelScaler(scaling, summary.mean, summary.std)(pixels)
    expected = split.pool.images / 255
    if scaling != "unit":
        expected -= expected.mean((0, 1, 2))
    if scaling == "standardize":
        expected /= expected.std((0, 1, 2))
    np.testing.assert_allclose(scaled.permute(0, 2, 3, 1), expected, atol=1e-5)


@pytest.fixture
def dot():
    """A spot 6 pixels right of the middle of a wide image."""
    image = torch.zeros(21, 41)
    image[9:12, 25:28] = 1
    return image


def test_translate_moves_by_whole_pixels_within_its_share(dot):
    moved = changed(dot, Translate(share=0.1))
    rows, columns = centres(moved)
    assert set(rows.round().tolist()) == set(range(-2, 3))
    assert set((columns - 6).round().tolist()) == set(range(-4, 5))
    torch.testing.assert_close(moved, moved.round(), atol=1e-4, rtol=0)


def test_rotate_keeps_distances_in_an_image_that_is_not_square(dot):
    rows, columns = centres(changed(dot, Rotate(degrees=60)))
    assert (rows.hypot(columns) - 6).abs().max() < 0.1
    assert 55 < rows.atan2(columns).rad2deg().abs().max() < 61


def test_scale_grows_and_shrinks_within_its_share(dot):
    _, columns = centres(changed(dot, Scale(share=0.3)))
    assert (columns.min() / 6, columns.max() / 6) == pytest.approx((0.7, 1.3), abs=0.04)


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 1), ("vertical", 0)])
def test_flip_mirrors_about_half_of_the_images(direction, axis):
    image = torch.arange(12.0).view(3, 4)
    results = changed(image, Flip(direction=direction)).round()
    mirrored, same = ((results == each).all(dim=(1, 2)).sum() for each in (image.flip(axis), image))
    assert mirrored + same == 200
    assert 70 < mirrored < 130


def test_erase_blanks_one_rectangle_in_its_share_of_the_images():
    blank = changed(torch.ones(40, 40), Erase(probability=0.3, area=0.25)) == 0
    areas = blank.sum((1, 2))
    assert torch.equal(areas, blank.any(1).sum(1) * blank.any(2).sum(1))
    assert 40 < (areas > 0).sum() < 80
    assert 0.2 < areas.max() / 1600 < 0.28


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_mix_gives_each_label_the_share_that_its_pixels_have(kind):
    labels = np.arange(400) % 2
    black_or_white = np.ones((400, 12, 12, 1), np.uint8) * 255 * labels[:, None, None, None]
    split = Split(LabelledImages(black_or_white.astype(np.uint8), labels), np.arange(400))
    how = preparation(400, [Mix(kind=kind, probability=0.6)], classes=2)
    (batch,) = feed(split).shuffled(how, (0, 1))
    torch.testing.assert_close(batch.images.mean((1, 2, 3)), batch.targets[:, 1])
    torch.testing.assert_close(batch.targets.sum(1), torch.ones(400))
    # Half of the partners are of the image's own class.
    assert 0.22 < (batch.targets.amax(1) < 1).float().mean() < 0.38
    assert ((batch.images > 0) & (batch.images < 1)).any() == (kind == "mixup")


def test_views_are_every_combination_of_flips_and_shifts(dot):
    views = torch.cat(list(views_of(dot[None, None], [Flip(), ShiftedViews(pixels=2)])))[:, 0]
    found = set(zip(*(each.tolist() for each in centres(views)), strict=True))
    steps = [(0, 0), (2, 0), (-2, 0), (0, 2), (0, -2)]
    assert found == {(down, side + right) for side in (6, -6) for down, right in steps}


def transformed(transform, images):
    transforms = DataSpec.model_validate({"source": "mnist", "augment": [transform]}).augment
    return augment(images, transforms, torch.from_numpy(draw(transforms, len(images), (0,))))


def test_a_crop_enlarges_a_part_and_uncovers_nothing():
    ramp = torch.arange(32.0).expand(200, 1, 32, 32) + 100
    inner = transformed({"crop": {"area": 0.25, "aspect": 1}}, ramp)[:, 0, 16, 2:-2]
    slopes = inner.diff().mean(dim=1)
    assert 0.5 <= slopes.min() < 0.55 < 0.95 < slopes.max() <= 1
    assert inner.min() >= 100


def test_a_bend_moves_no_pixel_further_than_its_share():
    ramp = torch.arange(40.0).expand(200, 1, 40, 40)
    moves = (transformed({"elastic": 0.1}, ramp) - ramp)[..., 5:-5, 5:-5].abs()
    assert 3 < moves.max() <= 4


def test_jitter_changes_colours_within_its_strength_and_keeps_greys_grey():
    grey = transformed({"jitter": {"strength": 0.2, "hue": 0.5}}, torch.full((200, 3, 4, 4), 100.0))
    torch.testing.assert_close(grey[:, 0], grey[:, 2])
    assert 80 <= grey.min() < 83 < 117 < grey.max() <= 120
    reddish = torch.tensor([150.0, 100, 100]).view(1, 3, 1, 1).expand(200, 3, 4, 4)
    turned = transformed({"jitter": {"strength": 0, "hue": 0.5}}, reddish)
    assert set(turned[:, :, 0, 0].argmax(dim=1).tolist()) == {0, 1, 2}
    torch.testing.assert_close(turned.sum(dim=1), reddish.sum(dim=1))
