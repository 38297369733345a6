"""`model.from_run` starts from an earlier run, and never scores on what that run has seen."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import tiny, write_pictures
from painted import rows_of
from safetensors.torch import load_file

from orchestrator import check, resume, submit
from orchestrator.data.run_images import dataset_of
from orchestrator.errors import InputError
from orchestrator.models.build import build_network, initialise
from orchestrator.models.plan import plan_model
from orchestrator.runs.folder import RunFolder
from orchestrator.training.earlier_run import load_earlier_weights

FOLDER = {"source": "folder", "path": "digits"}


def continuing(run, changes=None):
    return tiny({"data": FOLDER, "model": {"from_run": str(run.path)}, **(changes or {})})


def splits_of(run):
    return {name: split for name, (split, _) in rows_of(dataset_of(RunFolder(run.path))).items()}


@pytest.fixture
def first():
    write_pictures(Path("digits"), 300, names="012")
    return submit(tiny({"data": FOLDER, "train.epochs": 4}))


def test_it_starts_where_the_earlier_run_ended_and_needs_it_no_longer(first):
    second = submit(continuing(first, {"train.optimizer.lr": 1e-9, "train.epochs": 1}))
    assert second.result.test.confusion == first.result.test.confusion
    assert second.result.test.loss == pytest.approx(first.result.test.loss, rel=1e-4)
    shutil.rmtree(first.path)
    assert len(resume(second, epochs=2).history) == 2
    assert second.evaluate().count == 30


def test_known_classes_keep_their_rows_of_the_head_and_a_new_class_gets_its_own(first):
    model = RunFolder(first.path).spec.model.model_copy(update={"from_run": str(first.path)})
    plan = plan_model(model, (1, 28, 28), 4)
    initialise(network := build_network(plan, torch.device("cpu")), plan, seed=0)
    fresh, stored = network.dense1.weight.clone(), load_file(first.path / "model.safetensors")
    data = RunFolder(first.path).manifest().outline.data
    load_earlier_weights(
        network, plan, data.model_copy(update={"classes": ["new", "2", "other", "0"]})
    )
    assert network.conv1.weight.equal(stored["0.conv1.weight"])
    assert network.dense1.weight[[1, 3]].equal(stored["0.dense1.weight"][[2, 0]])
    assert network.dense1.weight[[0, 2]].equal(fresh[[0, 2]])


def test_pictures_keep_their_splits_whatever_the_seed_and_new_ones_are_divided(first):
    write_pictures(Path("digits"), 400, names="0123", first=400)
    second = submit(continuing(first, {"data.split_seed": 5}))
    before, now = splits_of(first), splits_of(second)
    assert second.result.classes == list("0123")
    assert {name: now[name] for name in before} == before
    assert {now[name] for name in now if name not in before} == {"train", "validation", "test"}


def test_what_any_earlier_run_has_seen_is_never_scored(first):
    write_pictures(Path("other"), 90, names="012", first=600)
    second = submit(continuing(first, {"data.path": "other"}))
    assert second.evaluate("digits").count == 30
    third = submit(continuing(second, {"data.path": "other", "data.test_path": "digits"}))
    assert third.result.test.count == 30


def test_built_in_data_is_kept_apart_too():
    first = submit(tiny())
    second = submit(
        tiny({"model": {"from_run": str(first.path)}, "data.limit": 3000, "data.split_seed": 1})
    )
    earlier, now = (dataset_of(RunFolder(each.path)) for each in (first, second))
    assert set(earlier.train.rows).isdisjoint(now.validation.rows)


def test_a_backbone_is_fine_tuned_from_the_run_without_its_pretrained_file(pretrained):
    write_pictures(Path("digits"), 200)
    first = submit(tiny({"data": FOLDER, "model": pretrained}))
    write_pictures(Path("few"), 90, names="abc", first=600)
    spec = continuing(first, {"data.path": "few", "model.trainable_blocks": 0, "train.epochs": 1})
    second = submit(spec)
    before, after = (load_file(each.path / "model.safetensors") for each in (first, second))
    assert [name for name in after if name[0] == "0" and not after[name].equal(before[name])] == [
        "0.backbone.head.bias",
        "0.backbone.head.weight",
    ]
    assert second.result.validation.accuracy > 0.8


def test_a_run_that_cannot_serve_is_refused_before_a_folder_is_made(first):
    problems = {
        "is not a run": {"model.from_run": "nowhere"},
        "that run's model has layers": {"model.backbone": "resnet18"},
        "do not fit this network": {"data.size": 20},
        "is not an option of a model with layers": {"model.trainable_blocks": 1},
    }
    for message, changes in problems.items():
        with pytest.raises(InputError, match=message):
            submit(continuing(first, changes))
    assert list(Path("runs").iterdir()) == [first.path]


def test_code_from_the_earlier_run_needs_trust(first):
    Path("net.py").write_text(
        "from torch import nn\ndef net(classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))\n"
    )
    own = submit(tiny({"data": FOLDER, "model": {"module": "net.py:net"}}))
    assert submit(continuing(own)).result.status == "finished"
    with (own.path / "code" / "net.py").open("a") as file:
        file.write("open('executed', 'w').close()\n")
    with pytest.raises(InputError, match="--trust-code"):
        check(continuing(own))
    assert not Path("executed").exists()

    Path(own.path, "elsewhere.py").write_text("open('executed', 'w').close()\n")
    card = own.path / "model.json"
    card.write_text(card.read_text().replace("code/net.py", "elsewhere.py"))
    with pytest.raises(InputError, match="--trust-code"):
        check(continuing(own))
    assert not Path("executed").exists()


def test_a_few_new_pictures_adjust_the_earlier_head_and_do_not_replace_it(pretrained):
    write_pictures(Path("digits"), 1500)
    first = submit(tiny({"data": FOLDER, "model": {**pretrained, "trainable_blocks": 0}}))
    write_pictures(Path("few"), 30, first=2000)
    write_pictures(Path("new"), 500, first=3000)
    data = {"source": "folder", "path": "few", "test_path": "new", "validation": 0.34}
    second = submit(
        continuing(first, {"data": data, "train.epochs": 1, "model.trainable_blocks": 0})
    )
    assert second.result.test.accuracy > first.evaluate("new").accuracy - 0.03
