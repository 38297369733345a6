"""Cross-validation's folds divide the same images, and keep the test set and each group whole."""

import numpy as np
import pytest
from helpers import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import orchestrator
from orchestrator.data.dataset import load_dataset
from orchestrator.data.run_images import dataset_of
from orchestrator.data.sampling import random_bits, stratified_folds
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.data import DataSpec


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6)), min_size=5), st.integers(2, 5))
def test_every_fold_gets_whole_groups(classes_and_sizes, count):
    classes, sizes = np.array(classes_and_sizes).T
    groups = np.repeat(np.arange(len(sizes)), sizes)
    folds = stratified_folds(classes[groups], count, groups, random_bits(len(groups), 0))
    assert set(folds) == set(range(1, count + 1))
    assert all(len(set(folds[groups == each])) == 1 for each in groups)
    for label in set(classes):
        per_fold = np.bincount(folds[classes[groups] == label], minlength=count + 1)[1:]
        assert np.ptp(per_fold) <= sizes[classes == label].max()


@pytest.fixture
def photos(tmp_path):
    """Thirty patients with three pictures each, one copied picture, and a validation split."""
    random, rows = np.random.default_rng(0), ["file,label,patient,split"]
    for index in range(90):
        pixels = (
            random.integers(0, 255, (12, 12), np.uint8)
            if index != 3
            else np.array(Image.open("0.png"))
        )
        Image.fromarray(pixels).save(f"{index}.png")
        split = "train" if index < 60 else "validation" if index < 75 else "test"
        rows.append(f"{index}.png,{'ab'[index // 6 % 2]},p{index // 3},{split}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    return {"source": "csv", "path": str(tmp_path / "labels.csv"), "group_column": "patient"}


def test_the_folds_validate_on_each_image_once(photos):
    plain = load_dataset(DataSpec(**photos))
    folds = [load_dataset(DataSpec(**photos, folds=4, fold=each)) for each in (1, 2, 3, 4)]
    available = {*plain.train.rows, *plain.validation.rows}
    assert sorted(row for each in folds for row in each.validation.rows) == sorted(available)
    names = [int(name.removesuffix(".png")) for name in plain.decoded.names()]
    for each in folds:
        assert list(each.test.rows) == list(plain.test.rows)
        assert {*each.train.rows} == available - {*each.validation.rows}
        held_out, trained = ({names[r] // 3 for r in s.rows} for s in (each.validation, each.train))
        assert held_out.isdisjoint(trained)
        assert (0 in held_out) == (1 in held_out)  # These two patients share the copy.


def test_more_folds_than_groups_are_refused(photos):
    with pytest.raises(orchestrator.InputError, match=r"data.folds: .* than the \d+ groups"):
        orchestrator.check(tiny({"data": {**photos, "limit": 5, "folds": 20}}))


def test_no_fold_validates_on_what_an_earlier_run_trained_on():
    first = orchestrator.submit(tiny({"train.epochs": 1, "data.limit": 200}), out="first")
    changes = {"model": {"from_run": "first"}, "data.limit": 400, "data.folds": 2}
    sweep = orchestrator.submit(tiny({**changes, "train.epochs": 1}))
    seen = set(dataset_of(RunFolder(first.path)).train.rows)
    one, two = (set(dataset_of(RunFolder(run.path)).validation.rows) for run in sweep.runs)
    assert len(one) + len(two) == 400 - len(seen)
    assert one.isdisjoint(two)
    assert seen.isdisjoint(one | two)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.fold": 2}, "data.fold: needs data.folds to be at least 2"),
        ({"data.folds": 3, "ensemble": 2}, "ensemble: .* write 3"),
        ({"data.folds": 1}, "data.folds"),
    ],
)
def test_settings_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(orchestrator.InputError, match=message):
        orchestrator.check(tiny(changes))
