"""Frozen layers run once for each image, and training from their outputs changes no result."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import make_trainer, tiny, trained, untimed, write_pictures
from safetensors.torch import load_file, save_file

from orchestrator import clear_cache, list_cache, submit
from orchestrator.errors import OrchestratorError
from orchestrator.training import time_limit
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.feature_cache import LIMIT_VARIABLE, FeatureCache
from orchestrator.training.frozen import FrozenLayers

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def passes(monkeypatch):
    """Lists the size of each batch that is added to a cache."""
    sizes, add = [], FeatureCache.add
    monkeypatch.setattr(FeatureCache, "add", lambda *a: (sizes.append(len(a[1])), add(*a)))
    return sizes


@pytest.fixture
def head_only(pretrained):
    write_pictures(Path("digits"), 300)
    data = {"source": "folder", "path": "digits"}
    return tiny({"data": data, "model": {**pretrained, "trainable_blocks": 0}, "train.epochs": 3})


def test_epochs_and_later_runs_share_one_pass_and_new_pictures_cost_their_own(head_only, passes):
    run = submit(head_only)
    assert sum(passes) == 300
    assert run.result.test.confusion == run.evaluate().confusion
    assert run.result.test.loss == pytest.approx(run.evaluate().loss, rel=1e-5)

    passes.clear()
    shutil.move("digits", "moved")
    submit(head_only, overrides={"data.path": "moved", "train.label_smoothing": 0.2, "seed": 3})
    assert passes == []

    write_pictures(Path("moved"), 10, first=300)
    submit(head_only, overrides={"data.path": "moved"})
    # A picture that moves into or out of the test set is needed in the other precision.
    assert 10 <= sum(passes) <= 16


def test_a_wrong_estimate_of_the_tests_time_costs_no_training_images(
    head_only, passes, monkeypatch
):
    monkeypatch.setattr(time_limit, "seconds_per_image", lambda *_: 3600)
    monkeypatch.setattr(FrozenLayers, "batch_size", 20)
    overrides = {"model.linear_probe": True, "train.epochs": 1, "train.time": 600}
    run = submit(head_only, overrides=overrides)
    assert run.history[0].images == 300 - run.result.validation.count - run.result.test.count
    assert sum(passes) == 300
    assert run.result.test.loss == pytest.approx(run.evaluate().loss, rel=1e-5)

    # A cache that keeps nothing would make the test repeat the work, so its time stays reserved.
    clear_cache()
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    assert submit(head_only, overrides=overrides).history[0].images == 100


def test_other_weights_or_preprocessing_get_features_of_their_own(head_only, passes, tmp_path):
    submit(head_only)
    overlay = head_only["model"]["args"]["pretrained_cfg_overlay"]
    weights = load_file(overlay["file"])
    overlay["file"] = str(tmp_path / "own.safetensors")
    save_file(weights, overlay["file"])
    submit(head_only)
    for change in ({"data.scaling": "unit"}, {"data.size": 20}, {}):
        if not change:
            weights["blocks.0.mlp.fc1.bias"][0] += 0.01
            save_file(weights, overlay["file"])
        passes.clear()
        submit(head_only, overrides=change)
        assert sum(passes) == 300


def test_the_last_blocks_learn_the_same_from_the_cache_as_from_pixels(pretrained, monkeypatch):
    settings = {"model": {**pretrained, "trainable_blocks": 1}, "train.optimizer": "sgd"}
    first = make_trainer(settings).model.state_dict()
    cached = trained(settings)
    assert cached.factory.frozen
    monkeypatch.setattr(FrozenLayers, "before", lambda *_: None)
    plain = trained(settings)
    torch.testing.assert_close(cached.model.state_dict(), plain.model.state_dict())
    changed = [
        name for name, each in cached.model.state_dict().items() if not each.equal(first[name])
    ]
    assert {name.split(".")[1] for name in changed} == {"blocks", "norm", "head"}
    assert {name.split(".")[2] for name in changed if ".blocks." in name} == {"2"}


def test_augmented_images_are_not_served_from_the_cache(pretrained, passes):
    trained({"model": {**pretrained, "trainable_blocks": 1}, "data.augment": ["translate"]})
    assert passes == []


def test_a_run_that_stops_after_its_head_resumes_to_the_same_weights(pretrained):
    model = {**pretrained, "linear_probe": True, "trainable_blocks": 2}
    settings = {"model": model, "train.epochs": 3, "train.weight_averaging": 0.9}
    whole, stopped = trained(settings), make_trainer(settings)
    stopped.run_epoch()
    stopped.checkpoint().save(Path("saved"))
    clear_cache()
    resumed = trained(settings, start=Checkpoint.load(Path("saved")))
    assert untimed(resumed.history.epochs)[0] == untimed(whole.history.epochs)[0]
    torch.testing.assert_close(
        resumed.model.state_dict(), whole.model.state_dict(), atol=2e-3, rtol=0
    )


def test_a_damaged_file_is_computed_again(head_only, empty_cache):
    first = submit(head_only)
    for file in empty_cache.glob("features-*/*"):
        content = file.read_bytes()
        file.write_bytes(content[:-200] + bytes(200))
    assert untimed(submit(head_only).history) == untimed(first.history)


def test_the_cache_keeps_to_its_limit_by_evicting_what_was_used_longest_ago(
    monkeypatch, empty_cache
):
    monkeypatch.setenv(LIMIT_VARIABLE, "0.001")
    for key in "abc":
        (cache := FeatureCache(key)).add([1, 2], torch.ones(2, 50_000))
        cache.save()
        assert 1 in FeatureCache("a")
    assert [1 in FeatureCache(key) for key in "abc"] == [True, False, True]
    assert [each.source for each in list_cache()] == ["frozen features"] * 2
    clear_cache()
    assert list_cache() == []


def test_a_run_works_without_any_room_in_the_cache(head_only, monkeypatch, empty_cache):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    run = submit(head_only, overrides={"model.trainable_blocks": 1})
    assert run.result.test.accuracy > 0.6
    assert list(empty_cache.glob("features-*/*")) == []
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    with pytest.raises(OrchestratorError, match="must be a number of gigabytes, not 'lots'"):
        submit(head_only)
