"""Copies of a picture share a split, and splits keep their shares."""

import io
from collections import Counter

import numpy as np
import pytest
from helpers import digits
from hypothesis import given
from hypothesis import strategies as st
from painted import TWO, blotches, dataset_at, rows_of, save, sizes
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from orchestrator.data.duplicates import connected, find_copies, identify
from orchestrator.data.pictures import ImageHeader
from orchestrator.data.sampling import stratified_split


@pytest.mark.parametrize(
    ("name", "side", "options"),
    [
        ("jpg", 48, {"quality": 60}),
        ("jpg", 30, {}),
        ("png", 100, {}),
        ("webp", 40, {}),
    ],
)
def test_a_picture_and_its_saved_copy_share_a_split(name, side, options):
    for index in range(50):
        save(f"data/{TWO[index % 2]}/{index}.png", picture := blotches(index))
        save(f"data/{TWO[index % 2]}/{index}.copy.{name}", picture.resize((side, side)), **options)
    dataset = dataset_at(test_share=0.3)
    homes = {(file.partition(".")[0], split) for file, (split, _) in rows_of(dataset).items()}
    assert (len(homes), dataset.decoded.audit.copies, len(dataset.test)) == (50, 50, 30)
    assert dataset_at(near_copies=False).decoded.audit.copies == 0


def test_a_resized_copy_of_a_test_picture_is_not_trained_on():
    for index in range(30):
        save(
            f"data/{'train' if index > 5 else 'test'}/{TWO[index % 2]}/{index}.png", blotches(index)
        )
    save("data/train/red/leak.jpg", blotches(0).resize((32, 32)))
    dataset = dataset_at()
    assert dataset.decoded.audit.leaks.examples == [["test/red/0.png", "train/red/leak.jpg"]]
    assert "train/red/leak.jpg" not in rows_of(dataset)


def test_copies_of_digits_are_found_and_similar_digits_are_not():
    images = digits(8000)[0]
    assert len(set(find_copies(identify(images[..., None])))) == 8000
    copies = []
    for image in images[:500]:
        Image.fromarray(image).resize((24, 24)).save(file := io.BytesIO(), "JPEG")
        copies.append(np.array(Image.open(file).resize((28, 28), Image.Resampling.BILINEAR)))
    headers = [ImageHeader(28, 28, True)] * 8000 + [ImageHeader(24, 24, True, is_lossy=True)] * 500
    groups = find_copies(identify(np.concatenate([images, copies])[..., None], headers))
    assert (groups[:500] == groups[8000:]).mean() > 0.99
    assert len(set(groups[:8000])) == 8000


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_class_with_one_background_is_not_one_picture(suffix):
    rng = np.random.default_rng(0)
    for index in range(60):
        scene = np.array(blotches(index % 2)) + rng.normal(0, 3, (48, 48, 3))
        save(f"data/{TWO[index % 2]}/{index}.{suffix}", scene.clip(0, 255).astype(np.uint8))
    assert dataset_at().decoded.audit.copies == 0


def test_many_small_classes_keep_the_shares_and_follow_the_seed():
    rng = np.random.default_rng(0)
    for label in range(40):
        for index in range(4 + label % 3):
            save(f"data/{label}/{index}.png", picture := rng.integers(0, 256, (4, 4), np.uint8))
    save("data/39/copy.png", picture)
    tested = Counter()
    for seed in range(12):
        dataset = dataset_at(split_seed=seed)
        assert sizes(dataset) == (162, 18, 20)
        tested.update(label for split, label in rows_of(dataset).values() if split == "test")
    assert len(tested) == 40
    assert max(tested.values()) < 12


@given(st.integers(0, 99), st.integers(6, 60), st.integers(1, 4), st.floats(0.1, 0.4))
def test_a_split_keeps_its_share_and_its_groups(seed, classes, largest, share):
    group_sizes = np.random.default_rng(seed).integers(1, largest + 1, classes * 4)
    groups = np.repeat(np.arange(classes * 4), group_sizes)
    stay, go = stratified_split(groups % classes, count := round(len(groups) * share), seed, groups)
    assert abs(len(go) - count) < largest
    assert not set(groups[stay]) & set(groups[go])
    assert len(set(groups[stay] % classes)) == classes


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_linked_items_are_joined_as_scipy_joins_them(links):
    pairs = np.array(links, np.int64).reshape(-1, 2).T
    theirs = connected_components(coo_array((np.ones(len(links)), pairs), (20, 20)))[1]
    assert np.unique(connected(20, pairs), return_inverse=True)[1].tolist() == theirs.tolist()
