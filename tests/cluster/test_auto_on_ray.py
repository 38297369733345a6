"""Time limits, cached features and `model: auto` also work with several workers and in searches."""

import pytest
from helpers import tiny
from painted import paint

from orchestrator import resume, submit
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.loading import load_spec


def test_two_workers_fit_the_same_head_and_blocks_as_one(pretrained):
    settings = {"model": {**pretrained, "trainable_blocks": 1}, "train.precision": "fp32"}
    spec = tiny({**settings, "train.optimizer": "sgd", "train.time": "1h"})
    one, two = (submit(spec, overrides={"resources.workers": each}) for each in (1, 2))
    assert [each.val_loss for each in two.history] == pytest.approx(
        [each.val_loss for each in one.history], rel=0.02
    )


def test_auto_runs_its_trials_on_ray_tune():
    paint("colours/{}", count=30)
    run = submit("colours", overrides={"resources.workers": 2, "train.epochs": 3})
    assert RunFolder(run.path).manifest().placement.runner == "ray_tune"
    assert run.result.test.accuracy == 1


def test_a_search_starts_no_trial_once_its_time_is_up():
    tune = {"trials": 50, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 1e-1]}}}
    run = submit(tiny({"tune": tune, "train.time": "0.1s"}))
    assert len(run.trials) <= 4
    assert "(train.time)" in " ".join(run.result.notes)
    assert load_spec(run.path / "best.yaml")[0].train.time is None


def test_seeds_that_join_a_timed_ensemble_train_as_long_as_the_others_did():
    run = submit(tiny({"ensemble": 2, "train": {"time": "0.1s", "batch_size": 32}}))
    assert [each.epochs for each in resume(run, trials=3).trials] == [1, 1, 1]
