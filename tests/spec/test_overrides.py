import pytest
from helpers import tiny, tiny_file

from orchestrator import InputError
from orchestrator.spec.loading import load_spec, parse_override


def with_settings(*settings, changes=None):
    return load_spec(tiny_file(changes), dict(map(parse_override, settings)))[0]


def test_values_are_read_as_yaml():
    spec = with_settings("train.optimizer.lr=1E-3", "data.augment=[flip, {rotate: 5}]")
    assert spec.train.optimizer.lr == 1e-3
    assert [each.kind for each in spec.data.augment] == ["flip", "rotate"]


def test_a_class_may_be_named_by_a_number():
    assert with_settings("train.class_weights.3=2").train.class_weights == {"3": 2}


def test_names_stay_as_typed():
    assert with_settings("name=007 #1").name == "007 #1"


def test_paths_reach_into_short_forms_and_missing_sections():
    short = {"train.schedule": "linear", "model.layers.1": "max_pool"}
    spec = with_settings(
        "train.schedule.warmup=0.2",
        "model.layers.1.max_pool.size=3",
        "model.layers.2.dense.bias=false",
        "train.early_stopping.patience=7",
        changes=short,
    )
    assert (spec.train.schedule.name, spec.train.schedule.warmup) == ("linear", 0.2)
    assert spec.model.layers[1].size == 3
    assert (spec.model.layers[2].units, spec.model.layers[2].bias) == ("classes", False)
    assert spec.train.early_stopping.patience == 7


def test_a_bare_value_keeps_the_other_options():
    spec = with_settings("model.layers.0.conv=32", "train.optimizer=sgd")
    assert (spec.model.layers[0].filters, spec.model.layers[0].activation) == (32, "relu")
    assert (spec.train.optimizer.name, spec.train.optimizer.lr) == ("sgd", 0.01)


def test_a_search_can_be_changed_or_switched_off():
    search = {"tune.space": {"train.optimizer.lr": {"choice": [0.1]}}}
    spec = with_settings("tune.space.train.optimizer.lr={uniform: [1e-3, 1e-2]}", changes=search)
    assert spec.tune.space["train.optimizer.lr"].values == [1e-3, 1e-2]
    assert with_settings("tune=null", changes=search).tune is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epochs", "--set takes PATH=VALUE"),
        ("train.epoch=3", "--set: train.epoch: unknown key; did you mean 'epochs'"),
        ("trian.epochs=3", "--set: trian: unknown key; did you mean 'train'"),
        ("train.epochs=many", "--set: train.epochs: expected a whole number"),
        ("train.epochs.x=1", "train.epochs is a single value"),
        ("model.layers.9.dense=1", "model.layers is a list of 3"),
        ("model.layers.1.dropout=0.5", "model.layers.1 has no 'dropout'; it is 'max_pool'"),
    ],
)
def test_a_wrong_override_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        with_settings(setting)


def test_the_callers_mapping_is_left_alone():
    load_spec(document := tiny(), {"train.epochs": 9})
    assert document == tiny()
