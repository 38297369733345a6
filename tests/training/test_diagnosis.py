"""Runs that cannot learn are stopped and explained. Slow ones never are."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import NOISY_LAYERS, ROOT, cli, make_trainer, tiny, trained, write_idx

from orchestrator import RunError, load_run, resume, submit
from orchestrator.data.cache import load_decoded
from orchestrator.data.images import LabelledImages
from orchestrator.spec.data import DataSpec
from orchestrator.training.diagnosis.probe import ActivationProbe

LONG_WARMUP = {"name": "linear", "warmup": 0.8}


def stack(depth, activation, optimizer, lr, *, init="auto", schedule="constant", **changes):
    """A narrow dense network, with 17 steps an epoch."""
    hidden = {"dense": {"units": 32, "activation": activation}}
    layers = [{"repeat": {"times": depth, "layers": [hidden]}}, {"dense": "classes"}]
    train = {"epochs": 50, "batch_size": 32, "optimizer": {"name": optimizer, "lr": lr}}
    model = {"layers": layers, "init": init}
    return {"model": model, "train": {**train, "schedule": schedule}, **changes}


def verdict(changes):
    trainer = make_trainer(changes)
    with pytest.raises(RunError):  # noqa: PT012
        while not trainer.is_done:
            trainer.run_epoch()
    (finding,) = trainer.history.findings
    assert finding.is_fatal
    return finding


@pytest.fixture
def imbalanced(tmp_path):
    """MNIST with 97% zeros."""
    pool = load_decoded(DataSpec(source="mnist")).pool
    mnist = LabelledImages(pool.images[:60_000], pool.labels[:60_000])
    rows = np.r_[np.flatnonzero(mnist.labels == 0)[:1940], np.flatnonzero(mnist.labels)[:60]]
    for stem in ("train", "t10k"):
        write_idx(tmp_path / f"{stem}-images-idx3-ubyte", mnist.images[rows, ..., 0])
        write_idx(tmp_path / f"{stem}-labels-idx1-ubyte", mnist.labels[rows])
    return {"data.path": str(tmp_path), "data.limit": None}


@pytest.mark.parametrize(
    ("changes", "kind", "path"),
    [
        (stack(16, "relu", "sgd", 0.01, init="pytorch"), "vanishing", "model.init"),
        (stack(9, "sigmoid", "sgd", 0.1), "vanishing", "model.layers.0.repeat.layers.0.dense"),
        (stack(3, "relu", "adam", 1), "stuck", "train.optimizer.lr"),
        (stack(2, "sigmoid", "sgd", 10), "stuck", "train.optimizer.lr"),
        (
            stack(3, "relu", "adam", 3e-3) | {"train.optimizer.weight_decay": 1},
            "stuck",
            "train.optimizer.weight_decay",
        ),
        (stack(1, "sigmoid", "adam", 1000), "diverged", "train.optimizer.lr"),
        (stack(2, "relu", "sgd", 1e30), "diverged", "train.optimizer.lr"),
    ],
)
def test_a_hopeless_run_stops_within_a_few_hundred_steps(changes, kind, path):
    finding = verdict(changes | {"train.epochs": 1000})
    assert (finding.kind, finding.path) == (kind, path)
    assert finding.step <= 520
    assert f"(epoch {finding.epoch})" in finding.seen
    assert kind == "diverged" or finding.layer in finding.seen


def test_the_evidence_takes_as_many_steps_on_ten_images():
    dead = stack(16, "relu", "sgd", 0.01, init="pytorch")
    finding = verdict(dead | {"data.limit": 20, "data.validation": 0.5, "train.epochs": 1000})
    assert finding.step == finding.epoch == 300


def test_a_dead_run_that_ends_before_the_evidence_is_in_still_fails():
    finding = verdict(stack(16, "relu", "sgd", 0.01, init="pytorch") | {"train.epochs": 2})
    assert (finding.kind, finding.step) == ("vanishing", 34)


@pytest.mark.parametrize(
    "changes",
    [
        stack(2, "sigmoid", "sgd", 0.001),
        stack(5, "sigmoid", "sgd", 0.01),
        stack(8, "sigmoid", "adam", 0.001),
        stack(2, "relu", "adam", 1e-8),
        stack(2, "relu", "sgd", 1e-7),
        stack(2, "relu", "adam", 1e-5, schedule={"name": "cosine", "warmup": 0.99}),
        stack(16, "relu", "adam", 1e-5, init="glorot"),
        stack(16, "relu", "adam", 1e-3, init="pytorch", schedule=LONG_WARMUP),
    ],
)
def test_a_slow_run_is_left_alone(changes):
    history = trained(changes).history
    assert len(history.epochs) == 50
    assert not any(finding.is_fatal for finding in history.findings)


@pytest.mark.parametrize("class_weights", [None, "balanced"])
@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_heavily_imbalanced_data_is_left_alone(imbalanced, activation, class_weights):
    changes = {**imbalanced, "train.epochs": 12, "train.class_weights": class_weights}
    history = trained(stack(3, activation, "sgd", 0.003) | changes).history
    assert len(history.epochs) == 12
    if activation == "sigmoid" and not class_weights:
        (finding,) = history.findings
        assert (finding.is_fatal, finding.path) == (False, "train.class_weights")
        assert "answers '0' for every" in finding.seen


def test_a_good_model_of_imbalanced_data_draws_no_finding(imbalanced):
    recipe = {"train.epochs": 3, "train.class_weights": "balanced", "train.label_smoothing": 0.2}
    changes = stack(1, "relu", "adam", 1e-3) | imbalanced | recipe | {"data.validation": 0.4}
    assert trained(changes).history.findings == []


def test_a_short_run_that_blew_up_is_told_to_lower_its_lr():
    finding = verdict(stack(1, "leaky_relu", "sgd", 3) | {"train.epochs": 3})
    assert finding.kind == "diverged"
    assert finding.advice.startswith("lower it from 3 ")


def test_the_good_epochs_before_a_divergence_can_be_kept():
    good = submit(tiny(stack(2, "relu", "sgd", 0.03) | {"train.epochs": 5}), out="run").result
    spec = Path("run/spec.yaml")
    spec.write_text(spec.read_text().replace("lr: 0.03", "lr: 1e30"))
    failed = cli("resume", "run", "--epochs", 9)
    assert failed.returncode == 1
    assert "resume run --epochs 5" in failed.stdout
    kept = resume("run", epochs=5).result
    assert (kept.status, kept.validation) == ("finished", good.validation)
    assert "ended after epoch 5" in kept.notes[0]


def test_class_weights_lift_the_rare_classes(imbalanced):
    changes = stack(1, "relu", "adam", 1e-3) | imbalanced | {"data.validation": 0.4}
    plain, weighted = (
        trained(changes | {"train.epochs": 2, "train.class_weights": each}).history.epochs[-1]
        for each in (None, "balanced")
    )
    assert weighted.val_balanced_accuracy > plain.val_balanced_accuracy + 0.1


def test_overfitting_is_named_with_its_epoch_and_stops_nothing():
    run = submit(tiny(stack(2, "relu", "adam", 0.01, **{"data.validation": 0.5})))
    (finding,) = run.result.diagnosis
    turn = min(run.result.history, key=lambda epoch: epoch.val_loss).epoch
    assert (run.result.status, finding.kind) == ("finished", "overfitting")
    assert f"after epoch {turn}:" in finding.seen


def test_a_healthy_run_is_never_probed(monkeypatch):
    monkeypatch.delattr(ActivationProbe, "_measure")
    assert trained({"data.limit": 6000}).history.findings == []


def test_probing_changes_nothing():
    slow = {"model.layers": NOISY_LAYERS, "train.optimizer.lr": 1e-8, "train.epochs": 14}
    watched, unwatched = (trained({**slow, "train.diagnose": each}) for each in (True, False))
    assert watched.callbacks[-1].paused_until
    states = (trainer.model.state_dict() for trainer in (watched, unwatched))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_the_published_vgg16_is_explained_with_the_line_to_change():
    spec = ROOT / "specs" / "vgg16_glorot.yaml"
    short = ["data.limit=100", "data.validation=0.2", "train.batch_size=8", "train.epochs=1"]
    done = cli("submit", spec, *(f"--set={each}" for each in short), "--json", "--out", "run")
    (finding,) = json.loads(done.stdout)["diagnosis"]
    line = spec.read_text().splitlines().index("  init: glorot") + 1
    assert (done.returncode, finding["kind"]) == (1, "vanishing")
    assert finding["layer"].startswith("conv")
    assert f"Change model.init (vgg16_glorot.yaml:{line})" in done.stderr
    assert not Path("run/model.safetensors").exists()


@pytest.mark.slow
def test_a_dead_trial_fails_and_frees_its_slot():
    tune = {
        "trials": 2,
        "scheduler": "none",
        "space": {"model.init": {"choice": ["auto", "pytorch"]}},
    }
    submit(tiny(stack(16, "relu", "sgd", 0.003, tune=tune)), out="run")
    trials = {trial.params["model.init"]: trial for trial in load_run("run").result.trials}
    assert (trials["auto"].status, trials["auto"].epochs) == ("finished", 50)
    assert trials["pytorch"].status == "failed"
    assert trials["pytorch"].epochs < 25
    assert "signal vanished" in trials["pytorch"].error
