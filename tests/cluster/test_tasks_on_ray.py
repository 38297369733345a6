"""Tags and numbers on several workers, and in searches and ensembles."""

import pytest
import torch
from helpers import checkpoint_tensors
from test_tags_and_numbers import task, train, write_data  # noqa: F401

from orchestrator.runs.folder import RunFolder


def test_two_workers_give_the_scores_of_one(task):  # noqa: F811
    exact = {
        "train.epochs": 2,
        "train.precision": "fp32",
        "train.optimizer": {"name": "sgd", "lr": 0.001},
    }
    exact["data.validation"] = 0.22  # The workers get different numbers of images.
    alone = train(task, exact, "alone").result.validation
    several = train(task, exact | {"resources.workers": 2}, "several").result.validation
    torch.testing.assert_close(checkpoint_tensors("several"), checkpoint_tensors("alone"))
    assert several.count == alone.count
    assert several.metrics == pytest.approx(alone.metrics, rel=1e-4)
    for name, values in alone.per_output.items():
        assert several.per_output[name] == pytest.approx(values, rel=1e-4)


def test_a_search_keeps_the_trial_with_the_lowest_error():
    write_data("regression")
    tune = {"space": {"train.optimizer.lr": {"grid": [1e-6, 3e-3]}}}
    run = train("regression", {"train.optimizer.lr": 1e-5, "train.metric": "rmse", "tune": tune})
    best = min(run.trials, key=lambda trial: trial.val_metrics["rmse"])
    assert (best.id, best.params) == (run.result.best_trial, {"train.optimizer.lr": 3e-3})
    assert "Val RMSE" in run.report().read_text()


def test_an_ensemble_of_taggers_has_thresholds_of_its_own():
    write_data("multilabel")
    run = train("multilabel", {"ensemble": 2, "train.epochs": 1, "train.optimizer.lr": 1e-4})
    members = [trial.history.validation.thresholds for trial in RunFolder(run.path).trials()]
    assert run.result.test.thresholds == run.result.validation.thresholds
    assert run.result.test.thresholds not in members
