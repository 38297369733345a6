import math
import re

import numpy as np
import pytest
from helpers import epoch_values, tiny

from orchestrator import InputError
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import Epoch, History
from orchestrator.search.bayesian import gaps_to_the_best
from orchestrator.search.gaussian_process import GaussianProcess
from orchestrator.search.optuna_study import importances
from orchestrator.search.samplers import Sampler
from orchestrator.spec.loading import load_spec
from orchestrator.spec.space import lies_in_space, own_sample, planned_trials, trial_spec

OPTIMIZERS = {"train.optimizer.name": {"choice": ["adam", "sgd"]}}
RATE, SMOOTHING = "train.optimizer.lr", "train.label_smoothing"
RATES = {RATE: {"loguniform": [1e-5, 1e-1]}}


def search(space, changes=None, **tune):
    return load_spec(tiny({**(changes or {}), "tune": {**tune, "space": space}}))[0]


def scored(number, params, accuracy):
    numbers = epoch_values(accuracy)
    history = History(epochs=[Epoch(**numbers)], best_epoch=1)
    return Trial(id=number, status="finished", params=params, history=history)


def sampled(spec, score=lambda params: 0.5, earlier=()):
    """The trials of a search whose scores come from a formula."""
    trials = list(earlier)
    sampler = Sampler(spec, spec.tune, trials)
    for number in range(len(trials) + 1, planned_trials(spec) + 1):
        params = sampler.propose(number, trials)
        trials.append(scored(number, params, score(params)))
    return trials


def values(trials, path):
    return [trial.params[path] for trial in trials]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.optimizer.lrr": {"choice": [1]}}, "has no 'lrr'; did you mean 'lr'"),
        ({"train.optimizer.momentum": {"uniform": [0, 0.9]}}, "has no 'momentum'"),
        ({**OPTIMIZERS, "train.optimizer.eps": {"choice": [0.1]}}, "has no 'eps'"),
        ({"model.layers.7.dropout": {"uniform": [0, 0.5]}}, "is a list of 3"),
        ({"model.layers.1.dropout": {"uniform": [0, 0.5]}}, "it is 'max_pool'"),
        ({"train.batch_size": {"uniform": [16, 64]}}, "expected a whole number"),
        ({SMOOTHING: {"uniform": [0, 1]}}, "below 1"),
        ({RATE: {"loguniform": [0, 1]}}, "above 0"),
        ({RATE: {"uniform": [1, 0.1]}}, "low below high"),
        ({"data.validation": {"choice": [0.1, 0.2]}}, "can vary only"),
        ({"train.metric": {"choice": ["loss", "accuracy"]}}, "can vary only"),
        ({"vars.width": {"integer": [1, 9]}}, "has no 'vars'"),
    ],
)
def test_a_space_that_cannot_work_is_refused(space, message):
    with pytest.raises(InputError, match=rf"tune\.space\..*{re.escape(message)}"):
        search(space)


@pytest.mark.parametrize(
    ("space", "tune", "message"),
    [
        (RATES, {"searcher": "grid"}, "a grid needs listed values for train.optimizer.lr"),
        (RATES, {"target": 99}, "write 0.99"),
        (RATES, {"time": "soon"}, "such as 90s, 10m or 1h30m"),
        ({"train.epochs": {"integer": [1, 10**6]}}, {"searcher": "grid"}, "1,000,000 points"),
        ({"model.layers.0.conv": {"choice": [4, 8]}}, {"scheduler": "pbt"}, "pbt copies weights"),
        (OPTIMIZERS, {"scheduler": "pbt"}, "pbt copies weights"),
    ],
)
def test_options_that_do_not_go_together_are_refused(space, tune, message):
    with pytest.raises(InputError, match=message):
        search(space, **tune)


@pytest.mark.parametrize(("text", "seconds"), [(90, 90), ("1.5m", 90), ("1h 30min", 5400)])
def test_time_is_written_as_people_write_it(text, seconds):
    assert search(RATES, time=text).tune.time == seconds


def test_random_samples_differ_lie_in_bounds_and_follow_the_seed():
    space = {**RATES, "train.epochs": {"integer": [1, 3]}}
    spec = search(space, trials=200, searcher="random")
    trials = sampled(spec)
    rates = sorted(values(trials, RATE))
    assert len(set(rates)) == 200
    assert 1e-5 <= rates[0] < 3e-4 < rates[100] < 3e-3 < rates[-1] <= 1e-1
    assert set(values(trials, "train.epochs")) == {1, 2, 3}
    assert trials == sampled(spec) != sampled(spec.model_copy(update={"seed": 1}))


def test_the_specs_own_values_come_first_and_no_choice_repeats_while_others_are_left():
    sizes = values(
        sampled(search({"train.batch_size": {"choice": [8, 16, 32, 64]}})), "train.batch_size"
    )
    assert (sizes[0], sorted(sizes)) == (32, [8, 16, 32, 64])


def test_own_values_are_spelt_as_the_space_spells_them():
    networks = [[{"dense": "classes"}], tiny()["model"]["layers"]]
    spec = search({"model.layers": {"choice": networks}, "train.optimizer": {"choice": ["sgd"]}})
    own = own_sample(spec, spec.tune)
    assert own == {"model.layers": networks[1], "train.optimizer": "adamw"}
    assert planned_trials(spec) == 3


@pytest.mark.parametrize(("sizes", "count"), [([16, 32], 6), ([8, 16], 7)])
def test_a_grid_tries_each_point_once(sizes, count):
    space = {"train.batch_size": {"choice": sizes}, "train.epochs": {"integer": [1, 3]}}
    points = [tuple(each.params.values()) for each in sampled(search(space, searcher="grid"))]
    assert len(points) == len(set(points)) == count
    assert set(points) >= {(size, epochs) for size in sizes for epochs in (1, 2, 3)}


def test_a_grid_among_ranges_is_walked_evenly():
    trials = sampled(search({"train.batch_size": {"grid": [8, 16, 64]}, **RATES}))
    assert values(trials, "train.batch_size") == [32] + [8, 16, 64] * 5
    assert len(set(values(trials, RATE))) == 16


def near_a_peak(params):
    return 1 / (1 + abs(params[SMOOTHING] - 0.7))


@pytest.mark.parametrize("searcher", ["gp", "tpe"])
def test_a_searcher_closes_in_on_a_peak_and_goes_on_from_the_records_as_if_unbroken(searcher):
    space = {SMOOTHING: {"uniform": [0, 0.9]}, **OPTIMIZERS, **RATES}
    spec = search(space, trials=50, searcher=searcher)
    trials, blind = (
        sampled(each, near_a_peak) for each in (spec, search(space, trials=50, searcher="random"))
    )
    misses = [
        sorted(abs(v - 0.7) for v in values(each[25:], SMOOTHING))[12] for each in (trials, blind)
    ]
    assert misses[0] < misses[1] / 2
    stored = [Trial.model_validate_json(trial.model_dump_json()) for trial in trials[:30]]
    assert sampled(spec, near_a_peak, earlier=stored) == trials
    for each in (trials, blind):
        shares = importances(spec.tune, "accuracy", each)
        assert max(shares, key=shares.get) == SMOOTHING


def test_a_gaussian_process_learns_which_coordinate_matters_and_where_it_is_unsure():
    points = np.random.default_rng(0).random((60, 2))
    model = GaussianProcess(points[:30], np.sin(6 * points[:30, 0]), [False, False])
    assert model.predict(points[30:])[0] == pytest.approx(np.sin(6 * points[30:, 0]), abs=0.1)
    mean, deviation = model.predict(far := np.array([[2.0, 0.5]]))
    model.expect(far)
    assert model.predict(far)[0] == pytest.approx(mean)
    assert model.predict(far)[1] < deviation / 5


def test_a_stopped_trial_is_compared_with_the_others_at_its_rung_and_a_failed_one_is_last():
    trials = [
        scored(1, {}, 0.9).model_copy(update={"standings": [(1, 0.5)]}),
        scored(2, {}, 0.7).model_copy(update={"standings": [(1, 0.6)]}),
        Trial(id=3, status="stopped", params={}, standings=[(1, 0.55)]),
        Trial(id=4, status="failed", params={}, standings=[(1, 0.99)]),
        Trial(id=5, status="stopped", params={}, standings=[(1, math.nan)]),
        Trial(id=6, status="running", params={}),
    ]
    expected = {1: 0, 2: 0.2, 3: 0.05, 4: math.inf, 5: math.inf}
    assert gaps_to_the_best(trials, "accuracy") == pytest.approx(expected)


@pytest.mark.parametrize("score", [near_a_peak, lambda params: 1.0])
def test_the_gaussian_process_proposes_only_new_values_that_the_space_holds(score):
    space = {SMOOTHING: {"uniform": [0.1, 0.7]}, "train.epochs": {"integer": [1, 10**6]}, **RATES}
    space |= {"train.batch_size": {"choice": [64, 8, 16]}, "train.clip_norm": {"choice": [None, 1]}}
    spec = search(space, searcher="gp")
    _, *trials = sampled(spec, score)
    assert all(lies_in_space(trial.params, spec.tune) for trial in trials)
    assert len({repr(trial.params) for trial in trials}) == 15


def test_each_optimizer_gets_its_own_defaults_also_after_saving():
    spec = search({**OPTIMIZERS, "train.optimizer.weight_decay": {"choice": [0.5]}})
    spec, _ = load_spec(spec.to_document())
    sample = {"train.optimizer.weight_decay": 0.5, "train.optimizer.name": "sgd"}
    optimizer = trial_spec(spec, sample).train.optimizer
    assert (optimizer.lr, optimizer.momentum, optimizer.weight_decay) == (0.01, 0.9, 0.5)


VARIED = {
    "vars": {"width": 4, "block": {"filters": 3, "kernel": 1}, "act": "relu", "rule": "adam"},
    "model.layers": [
        {"conv": "$width"},
        "$act",
        {"residual": [{"conv": {"filters": "1.5 * $width", "kernel": 1}}]},
        {"conv": "$block"},
        {"dense": "classes"},
    ],
    "train.optimizer": "$rule",
}


def test_a_variable_reaches_every_use_also_after_saving():
    space = {"vars.width": {"integer": [2, 9]}, "vars.rule": {"choice": ["sgd", "adam"]}}
    space |= {"model.layers.0.conv.kernel": {"choice": [5]}, **RATES}
    saved, _ = load_spec(search(space, VARIED).to_document())
    sample = {"vars.width": 8, "vars.rule": "sgd", "model.layers.0.conv.kernel": 5, RATE: 0.5}
    best, _ = load_spec(trial_spec(saved, sample).to_document())
    first, activation, residual, block, _ = best.model.layers
    assert (first.filters, first.kernel, activation.name) == (8, 5, "relu")
    assert (residual.layers[0].filters, block.filters, block.kernel) == (12, 3, 1)
    assert (best.train.optimizer.name, best.train.optimizer.lr) == ("sgd", 0.5)


def test_a_choice_of_network_may_leave_a_variable_unused():
    networks = [[{"dense": "classes"}], [{"dense": "$units"}, {"dense": "classes"}]]
    spec = search({"model.layers": {"choice": networks}}, {"vars": {"units": 7}})
    plain, wide = (
        load_spec(trial_spec(spec, {"model.layers": each}).to_document())[0] for each in networks
    )
    assert (plain.vars, wide.model.layers[0].units) == ({}, 7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({**VARIED, "vars.widht": 9}, "vars.widht: is never used"),
        ({**VARIED, "train.epochs": "$widt"}, "no variable 'widt'; did you mean 'width'"),
        ({**VARIED, "train.epochs": "2 * $act"}, "is not a number"),
        ({**VARIED, "train.epochs": "$act"}, "train.epochs: expected a whole number"),
        ({**VARIED, "vars": [1]}, "vars: expected a mapping"),
        ({"changes": [{"epoch": 2, "set": {"train.epochs": 9}}]}, "only these can change"),
        ({"changes": [{"epoch": 2, "set": {RATE: -1}}]}, "changes.0.set: .*above 0"),
    ],
)
def test_mistakes_with_variables_and_changes_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        load_spec(tiny(changes))
