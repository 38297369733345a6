"""By default, a pretrained backbone gets its head fitted first, and rates that suit it."""

import numpy as np
import pytest
import torch
from helpers import make_trainer, tiny
from scipy.optimize import minimize
from scipy.special import log_softmax

from orchestrator import check, resume, submit
from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.loading import load_spec
from orchestrator.training import linear_probe
from orchestrator.workflows.defaults import with_defaults


def filled(model, **sections):
    return with_defaults(load_spec({"data": {"source": "mnist"}, "model": model, **sections})[0])


@pytest.mark.parametrize(
    ("backbone", "lr"), [("resnet18", 5e-4), ("timm/test_vit", 2e-5), ("timm/test_convnext", 1e-4)]
)
def test_the_rate_suits_the_architecture(backbone, lr):
    spec = filled({"backbone": backbone})
    assert (spec.train.optimizer.lr, spec.model.linear_probe) == (lr, True)
    assert spec.train.layer_decay < 1
    assert spec.model.interpolation == "auto"
    assert spec.model.freeze_batch_norm == (backbone == "resnet18")


def test_what_the_spec_states_is_kept():
    train = {"optimizer": {"lr": 0.5}, "layer_decay": 1}
    spec = filled({"backbone": "timm/test_vit", "linear_probe": False}, train=train)
    assert (spec.train.optimizer.lr, spec.train.layer_decay, spec.model.linear_probe) == (0.5, 1, 0)
    assert filled({"backbone": "resnet18"}, train={"optimizer": "sgd"}).train.optimizer.lr == 0.01
    assert not filled({"backbone": "resnet18"}, train={"epochs": 1}).model.linear_probe
    scratch = filled({"backbone": "timm/test_vit", "pretrained": False})
    assert (scratch.train.optimizer.lr, scratch.train.layer_decay) == (1e-3, 1)


def test_a_search_over_backbones_gets_the_rate_that_suits_them_all():
    tune = {"space": {"model.backbone": {"choice": ["resnet18", "timm/test_vit"]}}}
    assert filled({"backbone": "resnet18"}, tune=tune).train.optimizer.lr == 2e-5


def test_a_head_that_is_no_dense_layer_gets_a_frozen_epoch_instead():
    model = filled({"backbone": "squeezenet1_1"}).model
    assert (model.linear_probe, model.freeze_epochs) == (False, 1)
    with pytest.raises(
        InputError, match=r"linear_probe: it needs a backbone that ends in one dense"
    ):
        check(tiny({"model": {"backbone": "squeezenet1_1", "linear_probe": True}}))


def test_the_head_is_the_solution_of_penalised_logistic_regression(pretrained, monkeypatch):
    monkeypatch.setattr(linear_probe, "_L2_PENALTIES", [0.05])
    trainer = make_trainer({"model": {**pretrained, "linear_probe": 200}})
    fitted = []
    monkeypatch.setattr(
        trainer.trainer, "_fit", lambda *a, fit=trainer._fit: (fitted.append(a[0]), fit(*a))
    )
    trainer.run_epoch()
    features, labels = fitted[0].images.double().numpy(), fitted[0].labels.numpy()
    assert trainer.history.epochs[0].images == len(labels) == 200
    assert np.bincount(labels).min() >= 15
    centred = features - features.mean(axis=0)
    centred /= np.sqrt((centred**2).mean())

    def log_probabilities(values):
        return log_softmax(centred @ values[10:].reshape(-1, 10) + values[:10], axis=1)

    def objective(values):
        return (
            0.05 * (values[10:] ** 2).sum() - log_probabilities(values)[range(200), labels].mean()
        )

    expected = log_probabilities(minimize(objective, np.zeros(330), method="L-BFGS-B").x)
    with torch.no_grad():
        found = trainer.model.backbone.head(fitted[0].images).softmax(dim=1)
    np.testing.assert_allclose(found, np.exp(expected), atol=0.01)


def test_the_schedule_starts_after_the_head_and_a_run_can_be_extended(pretrained):
    run = submit(tiny({"model": pretrained, "train": {"epochs": 2, "batch_size": 32}}))
    head, tuned = run.history
    assert head.lr == 0 < tuned.lr < 1e-5
    assert run.result.validation.accuracy >= head.val_accuracy > 0.7
    assert RunFolder(run.path).spec.train.optimizer.lr == 2e-5
    assert len(resume(run, epochs=3).history) == 3


def test_the_time_left_allows_for_the_slower_epochs_after_unfreezing(pretrained):
    trainer = make_trainer({"model": {**pretrained, "linear_probe": True}, "train.epochs": 5})
    assert trainer.later_work(1) == 4 * 3
    assert trainer.later_work(2) == 3
