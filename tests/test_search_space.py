import re

import pytest
from helpers import tiny

from orchestrator import InputError
from orchestrator.spec.loading import load_spec
from orchestrator.spec.space import draw_samples, trial_spec

OPTIMIZERS = {"train.optimizer.name": {"choice": ["adam", "sgd"]}}


def search(space, trials=4):
    return load_spec(tiny({"tune": {"trials": trials, "space": space}}))[0]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.optimizer.lrr": {"choice": [1]}}, "has no 'lrr'; did you mean 'lr'"),
        ({"train.optimizer.momentum": {"uniform": [0, 0.9]}}, "has no 'momentum'"),
        ({**OPTIMIZERS, "train.optimizer.eps": {"choice": [0.1]}}, "has no 'eps'"),
        ({"model.layers.7.dropout": {"uniform": [0, 0.5]}}, "is a list of 3"),
        ({"model.layers.1.dropout": {"uniform": [0, 0.5]}}, "it is 'max_pool'"),
        ({"train.batch_size": {"uniform": [16, 64]}}, "expected a whole number"),
        ({"train.label_smoothing": {"uniform": [0, 1]}}, "below 1"),
        ({"train.optimizer.lr": {"loguniform": [0, 1]}}, "above 0"),
        ({"train.optimizer.lr": {"uniform": [1, 0.1]}}, "low below high"),
        ({"data.validation": {"choice": [0.1, 0.2]}}, "can vary only"),
        ({"train.metric": {"choice": ["loss", "accuracy"]}}, "can vary only"),
    ],
)
def test_a_space_that_cannot_work_is_refused(space, message):
    with pytest.raises(InputError, match=rf"tune\.space\..*{re.escape(message)}"):
        search(space)


def test_samples_differ_lie_in_bounds_and_follow_the_seed():
    space = {
        "train.optimizer.lr": {"loguniform": [1e-5, 1e-1]},
        "train.epochs": {"integer": [1, 3]},
    }
    spec = search(space, trials=200)
    samples = list(draw_samples(spec))
    rates = sorted(sample["train.optimizer.lr"] for sample in samples)
    assert len(set(rates)) == 200
    assert 1e-5 <= rates[0] < 3e-4 < rates[100] < 3e-3 < rates[-1] <= 1e-1
    assert {sample["train.epochs"] for sample in samples} == {1, 2, 3}
    assert (
        samples
        == list(draw_samples(spec))
        != list(draw_samples(spec.model_copy(update={"seed": 1})))
    )


def test_choices_are_not_repeated_while_others_are_left():
    spec = search({"train.batch_size": {"choice": [8, 16, 32, 64]}})
    assert sorted(s["train.batch_size"] for s in draw_samples(spec)) == [8, 16, 32, 64]


def test_each_optimizer_gets_its_own_defaults_also_after_saving():
    spec = search({**OPTIMIZERS, "train.optimizer.weight_decay": {"choice": [0.5]}})
    spec, _ = load_spec(spec.to_document())
    sample = {"train.optimizer.weight_decay": 0.5, "train.optimizer.name": "sgd"}
    optimizer = trial_spec(spec, sample).train.optimizer
    assert (optimizer.lr, optimizer.momentum, optimizer.weight_decay) == (0.01, 0.9, 0.5)
