"""Specs as people write them, and what they are told when one is wrong."""

import json
from pathlib import Path

import jsonschema
import pytest
from helpers import ROOT, tiny

from orchestrator import InputError, check
from orchestrator.spec.loading import load_spec, with_absolute_data_paths
from orchestrator.spec.root import Spec
from orchestrator.spec.schema import json_schema
from orchestrator.spec.yaml_text import read_yaml, write_yaml

SPEC = """\
data:
  source: mnist
  augment:
    - translate: 0.1
model:
  layers:
    - conv: {filters: 8, activation: relu}
    - max_pool: 2
    - repeat:
        times: 2
        layers:
          - dense:
              units: 16
          - relu
    - dense: classes
train:
  epochs: 5
  optimizer:
    name: adam
    lr: 1e-3
tune:
  space:
    train.optimizer.lr: {loguniform: [1e-4, 1E-1]}
"""


def load(text, encoding="utf-8"):
    Path("s.yaml").write_bytes(text.encode(encoding))
    return load_spec("s.yaml")[0]


def refusal(text):
    Path("s.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        check("s.yaml")
    return str(error.value)


@pytest.mark.parametrize(("written", "number"), [("1e-3", 1e-3), ("1E-3", 1e-3), ("1.0e3", 1e3)])
def test_exponents_are_numbers_and_stay_so_when_saved(written, number):
    spec = load(SPEC.replace("lr: 1e-3", f"lr: {written}").replace("epochs: 5", "epochs: 1e2"))
    assert (spec.train.optimizer.lr, spec.train.epochs) == (number, 100)
    assert spec.tune.space["train.optimizer.lr"].values == [1e-4, 1e-1]
    assert load(write_yaml(spec.to_document())).model_dump() == spec.model_dump()


@pytest.mark.parametrize(
    ("right", "wrong", "start", "hint"),
    [
        ("train:", "trian:", "s.yaml:16: trian:", "'train'"),
        ("epochs", "epoch", "s.yaml:17: train.epoch:", "'epochs'"),
        ("filters", "filtres", "s.yaml:7: model.layers.0.conv.filtres:", "'filters'"),
        ("max_pool", "maxpool", "s.yaml:8: model.layers.1.maxpool:", "'max_pool'"),
        ("units", "unit", "s.yaml:13: model.layers.2.repeat.layers.0.dense.unit:", "'units'"),
        ("- relu", "- rleu", "s.yaml:14: model.layers.2.repeat.layers.1:", "'relu'"),
        ("n: relu", "n: ReLU", "s.yaml:7: model.layers.0.conv.activation:", "'relu'"),
        ("translate", "translte", "s.yaml:4: data.augment.0.translte:", "'translate'"),
        ("mnist", "fashion-mnist", "s.yaml:2: data.source:", "'fashion_mnist'"),
        ("adam", "adamm", "s.yaml:19: train.optimizer.name:", "'adam'"),
        ("  lr:", "  momentum:", "s.yaml:20: train.optimizer.momentum:", "not an option of adam"),
        ("  lr:", "  learning_rate:", "s.yaml:20: train.optimizer.learning_rate:", "lr"),
        ("loguniform", "log_uniform", "s.yaml:23: tune.space.train.optimizer.lr.", "'loguniform'"),
        ("epochs: 5", "epochs: 0", "s.yaml:17: train.epochs:", "at least 1"),
        ("epochs: 5", "epochs: 2.5", "s.yaml:17: train.epochs:", "a whole number"),
        ("epochs: 5", "epochs: true", "s.yaml:17: train.epochs:", "a whole number"),
        ("lr: 1e-3", "lr: .nan", "s.yaml:20: train.optimizer.lr:", "finite"),
        (
            "lr: 1e-3",
            "lr: 0,001",
            "s.yaml:20: train.optimizer.lr:",
            "a number, found the text '0,001'",
        ),
        ("filters: 8, ", "", "s.yaml:7: model.layers.0.conv:", "'filters' is missing"),
        ("filters: 8", "filters: 0", "s.yaml:7: model.layers.0.conv.filters:", "at least 1"),
        ("  units", "units", "s.yaml:13: model.layers.2.repeat.layers.0.units:", "indent"),
        ("max_pool: 2", "batch_norm: 0.99", "s.yaml:8: model.layers.1.batch_norm:", "0.01 here"),
        ("max_pool: 2", "max_pool: 27", "s.yaml:8: model.layers.1.max_pool:", "8x26x26"),
        ("  epochs", "\tepochs", "s.yaml:17:", "tabs"),
        ("epochs: 5", "epochs:\xa05", "s.yaml:17:", "no-break space"),
        ("relu}", "relu", "s.yaml:8:", "line 7"),
    ],
)
def test_a_mistake_is_located_and_explained_in_one_line(right, wrong, start, hint):
    message = refusal(SPEC.replace(right, wrong, 1))
    assert message.startswith(start)
    assert hint in message
    assert "\n" not in message


@pytest.mark.parametrize("merge", ["", "  <<: {batch_size: 8}\n"])
def test_a_key_written_twice_is_refused(merge):
    message = refusal(SPEC.replace("  epochs: 5\n", f"  epochs: 5\n  epochs: 6\n{merge}"))
    assert message == "s.yaml:18: 'train.epochs' is written twice, first on line 17"


def test_anchors_and_merges_work_and_an_override_changes_one_use():
    Path("s.yaml").write_text("""
data: {source: mnist}
model:
  layers:
    - conv: &conv {filters: 8, activation: relu}
    - conv: *conv
    - conv: {<<: *conv, filters: 16}
    - dense: classes
""")
    layers = load_spec("s.yaml", {"model.layers.0.conv.filters": 4})[0].model.layers[:3]
    assert [layer.filters for layer in layers] == [4, 8, 16]
    assert {layer.activation for layer in layers} == {"relu"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    assert load(SPEC.replace("\n", "\r\n"), encoding) == load(SPEC)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "a spec is a mapping"),
        ("- a list", "a spec is a mapping"),
        ("name: x", "'data' is missing"),
        ("\0", "not a YAML text"),
        ("#" * 200_000, "at most 100,000 bytes"),
        ("[" * 5_000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (BOMB, "aliases expand"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
    ],
    ids=range(9),
)
def test_files_that_are_not_specs_are_refused(text, reason):
    assert reason in refusal(text)


def test_many_mistakes_stay_within_a_few_lines():
    message = refusal(SPEC.replace("    - max_pool: 2\n", "    - nonsense\n" * 30))
    assert len(message.splitlines()) == 5
    assert message.endswith("and 26 more")


def test_paths_are_relative_to_the_spec_and_overrides_to_the_current_folder(tmp_path):
    (folder := tmp_path / "my specs").mkdir()
    (folder / "a b.yaml").write_text(write_yaml(tiny({"data.path": "../my data"})))
    spec, _ = load_spec("my specs/a b.yaml")
    assert (spec.name, spec.data.path) == ("a b", str(tmp_path / "my data"))
    assert load_spec("my specs/a b.yaml", {"data.path": "x"})[0].data.path == str(tmp_path / "x")


def test_data_paths_for_another_process_keep_their_meaning(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("here").mkdir()
    Path("link").symlink_to("here")
    absolute = {
        "here": tmp_path / "here",
        "~/here": tmp_path / "here",
        "shards/{0..3}.tar": tmp_path / "shards/{0..3}.tar",
    }
    for path in (*absolute, "~/on the cluster", "s3://bucket/data", tmp_path / "link"):
        found = with_absolute_data_paths({"data.test_path": path, "name": "here"})
        assert found == {"data.test_path": str(absolute.get(path, path)), "name": "here"}


@pytest.mark.parametrize("file", sorted(ROOT.glob("specs/*.yaml")), ids=lambda file: file.stem)
def test_shipped_specs_fit_the_schema_as_written_and_as_stored(file):
    jsonschema.validate(read_yaml(file.read_bytes(), "")[0], json_schema())
    jsonschema.validate(load_spec(file)[0].to_document(), json_schema())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("filters", "filtres"), ("- relu", "- rleu"), ("  lr:", "  l:"), ("epochs: 5", "epochs: 0")],
)
def test_the_schema_catches_mistakes(right, wrong):
    jsonschema.validate(read_yaml(SPEC.encode(), "")[0], json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(read_yaml(SPEC.replace(right, wrong, 1).encode(), "")[0], json_schema())


def test_the_schema_describes_every_section_and_variant():
    described = Spec.model_json_schema()["$defs"]
    assert [name for name, each in described.items() if "description" not in each] == []
    assert described["Conv"]["description"] in json.dumps(json_schema())


@pytest.mark.parametrize(
    ("path", "value"),
    [("ensemble", 101), ("data.bits", 32), ("data.test_augment", [{"shift": 33}])],
)
def test_a_count_keeps_to_its_own_limit(path, value):
    with pytest.raises(InputError, match="expected at most"):
        load_spec(ROOT / "specs" / "mlp.yaml", {path: value})
