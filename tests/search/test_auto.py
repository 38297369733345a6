"""`model: auto` sizes its candidates to the time, races them, and keeps a spec of the winner."""

import json
from pathlib import Path

import pytest
from helpers import cli, epoch_values, supply_random_weights, tiny, untimed
from hypothesis import given
from hypothesis import strategies as st
from painted import RGB, paint, save, swatch

from orchestrator import RunInterrupted, check, init, resume, submit
from orchestrator.errors import InputError
from orchestrator.launchers.local import LocalLauncher
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.search import Stage, Trial
from orchestrator.runs.records.training import History
from orchestrator.runs.results import rank_trials
from orchestrator.search.candidates import BACKBONES, MOBILENET, plan_auto
from orchestrator.search.runner import TrialRunner
from orchestrator.spec.loading import load_spec
from orchestrator.training.frozen import FrozenLayers
from orchestrator.training.speed import Speed

LAPTOP, GPU = Speed(0.02, 0.035), Speed(0.0002, 0.001)


def summary(shape, images, classes=5):
    counts = {"train": images, "validation": images // 9, "test": images // 4}
    return DataSummary(
        source="folder",
        digest="",
        shape=shape,
        classes=list(map(str, range(classes))),
        class_counts={name: [count // classes + 1] * classes for name, count in counts.items()},
        mean=[0.5] * shape[0],
        std=[0.2] * shape[0],
    )


def favourite(shape, images, speed, seconds, missing=()):
    data = summary(shape, images)
    first = plan_auto(data, speed, seconds, data.count("test"), missing).candidates[0]
    return first.name, first.side


def test_more_time_or_faster_hardware_buys_a_larger_network_and_input():
    photos = (3, 224, 224), 3000
    assert favourite(*photos, LAPTOP, 3)[0] == "mobilenetv3_large_100"
    short, long = favourite(*photos, LAPTOP, 25), favourite(*photos, LAPTOP, 300)
    assert short[0] == long[0] == "vit_small_patch14_dinov2"
    assert short[1] < long[1] == 224
    assert favourite(*photos, GPU, 60) == ("vit_base_patch14_dinov2", 224)


def test_many_thumbnails_are_fine_tuned_and_digits_are_trained_from_scratch():
    assert favourite((3, 32, 32), 45_000, LAPTOP, 100) == ("convnext_tiny", 64)
    assert favourite((3, 32, 32), 300, LAPTOP, 100)[0] == "vit_small_patch14_dinov2"
    assert favourite((1, 28, 28), 50_000, LAPTOP, 100) == ("small CNN", 28)


@given(
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 600), st.integers(1, 600)),
    images=st.integers(10, 10**6),
    seconds=st.none() | st.floats(0, 1e5),
    missing=st.sets(st.sampled_from(list(BACKBONES))),
)
def test_there_is_always_a_candidate_that_is_at_hand(shape, images, seconds, missing):
    data = summary(shape, images)
    plan = plan_auto(data, LAPTOP, seconds, data.count("test"), missing)
    assert plan.candidates
    assert missing.isdisjoint(each.backbone for each in plan.candidates)
    assert 0 < plan.validation_images <= data.count("validation")


@pytest.fixture
def photos(hub_cache, monkeypatch):
    """Colours, for which MobileNet alone has weights. A fixed speed fixes the plan."""
    supply_random_weights(hub_cache, MOBILENET.name.removeprefix("timm/"))
    monkeypatch.setattr(LocalLauncher, "measure_speed", lambda *_: Speed(1, 1))
    monkeypatch.setitem(vars(MOBILENET), "sides", range(64, 65))
    for colour in RGB:
        for index in range(20):
            save(f"photos/{colour}/{index}.png", swatch(colour, f"{colour}{index}", side=72))
    return "photos"


@pytest.mark.slow
def test_a_folder_is_raced_and_the_winners_spec_trains_it_again(photos):
    run = submit(photos)
    folder = RunFolder(run.path)
    stages = [(each.stage.name, each.stage.shown["network"]) for each in folder.trials()]
    assert stages[:2] == [("race", "mobilenetv3_large_100"), ("race", "small CNN")]
    assert stages[run.result.best_trial - 1][0] != "race"
    assert run.result.name == "photos"
    assert run.result.test.accuracy > 0.8
    assert run.predict("photos/red/0.png")[0].label == "red"

    notes = " ".join(run.result.notes)
    assert "vit_small_patch14_dinov2.lvd142m (88 MB)" in notes
    assert "hf download timm/vit_small_patch14_dinov2.lvd142m" in notes
    assert "small CNN" in run.report().read_text()
    assert "head on" in cli("show", run.path).stdout

    assert not load_spec(folder.best_spec_file)[0].has_trials
    again = submit(folder.best_spec_file)
    assert untimed(again.history) == untimed(run.history)


@pytest.mark.slow
def test_an_interrupted_run_goes_on_with_its_next_trial(photos, monkeypatch):
    whole, step = submit(photos), TrialRunner.step

    def until_the_second(runner, request):
        if request.trial == 2:
            raise KeyboardInterrupt
        return step(runner, request)

    with monkeypatch.context() as patch, pytest.raises(RunInterrupted) as stop:
        patch.setattr(TrialRunner, "step", until_the_second) or submit(photos)
    assert stop.value.run.predict("photos/red/0.png")
    assert resume(stop.value.run).trials == whole.trials
    with pytest.raises(InputError, match="submit it again with a longer --time"):
        resume(whole, trials=9)


def test_a_candidate_that_fails_gives_way_to_the_next(photos, hub_cache):
    (file,) = hub_cache.rglob("model.safetensors")
    file.write_bytes(b"damaged")
    run = submit(photos, overrides={"train.epochs": 4})
    assert "cannot get the weights of mobilenetv3" in run.trials[0].error
    assert load_spec(run.path / "best.yaml")[0].model.layers


def test_values_that_the_spec_states_go_before_autos(photos):
    stated = {"train.epochs": 2, "train.optimizer.lr": 0.005, "data.augment": ["flip"]}
    run = submit(init(photos, overrides=stated))
    best = load_spec(run.path / "best.yaml")[0]
    assert best.train.epochs <= 2
    assert best.train.optimizer.lr == 0.005
    assert run.trials[0].epochs == 1  # A head of the race is not fine-tuned.
    assert [each.kind for each in best.data.augment] == ["flip"]
    assert "batch_size" not in (run.path / "spec.yaml").read_text()


@pytest.mark.slow
def test_the_command_takes_data_and_a_time_and_trains_without_any_weights():
    paint("colours/{}", count=30)
    checked = cli("check", "colours", "--time", "5m")
    assert "small CNN" in checked.stdout
    assert "submit colours --time 5m" in checked.stdout
    result = json.loads(cli("submit", "colours", "--time", "5m", "--json", "--out", "run").stdout)
    assert result["test"]["accuracy"] == 1
    assert RunFolder(Path("run")).spec.train.time == 300
    assert "is a run; resume it" in cli("submit", "run").stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ensemble": 2}, "cannot go with model: auto"),
        ({"model": "resnet18"}, r"expected auto, or a mapping such as \{backbone: resnet18\}"),
        ({"train.class_weights": {"pink": 2}}, "no such class"),
    ],
)
def test_what_auto_cannot_do_is_refused(changes, message):
    paint("colours/{}")
    with pytest.raises(InputError, match=message):
        check("colours", overrides=changes)


def test_naming_a_backbone_replaces_auto():
    paint("colours/{}")
    overrides = {"model.backbone": "timm/test_resnet", "model.input_size": 32}
    assert check("colours", overrides=overrides).parameters


def test_a_head_that_starts_too_late_still_uses_every_image_in_the_cache(
    pretrained, empty_cache, monkeypatch
):
    monkeypatch.setattr(FrozenLayers, "batch_size", 50)
    spec = tiny({"model": {**pretrained, "trainable_blocks": 0}})
    assert 100 <= submit(spec, overrides={"train.time": 0.001}).history[0].images < 540
    submit(spec)
    assert submit(spec, overrides={"train.time": 0.001}).history[0].images == 540


def test_a_trial_of_the_race_wins_only_by_more_than_luck():
    def trial(number, accuracy, handicap):
        epoch = epoch_values(accuracy)
        stage = Stage(candidate=0, name="race", handicap=handicap, shown={})
        history = History(epochs=[epoch], best_epoch=1)
        return Trial(id=number, status="finished", params={}, history=history, stage=stage)

    assert rank_trials([trial(1, 0.92, 0.03), trial(2, 0.90, 0)], "accuracy")[0].id == 2
    assert rank_trials([trial(1, 0.92, 0.03), trial(2, 0.60, 0)], "accuracy")[0].id == 1
