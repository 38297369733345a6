"""Multi-label and regression runs work wherever runs on classes do."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import checkpoint_tensors, cli, supply_random_weights, untimed
from painted import measured_pictures, spec_for, tagged_pictures, write_table
from PIL import Image

from orchestrator import (
    InputError,
    RunFailedError,
    RunInterrupted,
    check,
    clear_cache,
    compare,
    report,
    resume,
    submit,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.search.candidates import MOBILENET
from orchestrator.training.callbacks import Checkpointer

MAIN = {"multilabel": "mean_average_precision", "regression": "r2"}
STEADY = {"train.epochs": 12, "train.optimizer.lr": 0.03, "data.validation": 0.2}


def write_data(task, file="labels.csv", **options):
    """Writes pictures and their table, and returns their labels."""
    if task == "multilabel":
        labels = tagged_pictures(**options)
        write_table(file, "file,tags", [(name, ";".join(each)) for name, each in labels.items()])
    else:
        labels = measured_pictures(**options)
        write_table(file, "file,price,mass", [(name, *each) for name, each in labels.items()])
    return labels


def spec_of(task):
    spec = spec_for("labels.csv") | {"model": {"layers": [{"avg_pool": 4}, {"dense": "classes"}]}}
    if task == "regression":
        spec["task"], spec["data"]["label_column"] = task, ["price", "mass"]
    return spec


@pytest.fixture(params=list(MAIN))
def task(request):
    write_data(request.param)
    return request.param


def train(task, changes={}, out=None):  # noqa: B006
    return submit(spec_of(task), overrides={**STEADY, **changes}, out=out)


def test_tags_are_learnt_predicted_and_exported():
    write_data("multilabel")
    run, new = train("multilabel"), tagged_pictures(8, "new", first=200)
    assert (run.result.task, run.result.metric) == ("multilabel", "mean_average_precision")
    perfect = {"mean_average_precision": 1, "f1": 1, "auc": 1, "ece": pytest.approx(0, abs=0.1)}
    assert run.result.test.metrics == perfect
    predictions = run.predict("new")
    assert {each.path: sorted(each.labels) for each in predictions} == new
    session = onnxruntime.InferenceSession(run.export())
    metadata = session.get_modelmeta().custom_metadata_map
    images = np.float32([Image.open(file) for file in new]).transpose(0, 3, 1, 2)
    (probabilities,) = session.run(["probabilities"], {"images": images})
    names, thresholds = (
        np.array(json.loads(metadata["classes"])),
        json.loads(metadata["thresholds"]),
    )
    assert [sorted(names[row]) for row in probabilities >= thresholds] == list(new.values())
    rows = list(csv.DictReader(io.StringIO(cli("predict", run.path, "new", "--csv").stdout)))
    assert [row["labels"] for row in rows] == [";".join(each.labels) for each in predictions]


def test_numbers_of_any_unit_are_learnt_predicted_and_exported():
    write_data("regression")
    run, new = train("regression"), measured_pictures(8, "new", first=200)
    assert min(run.result.test.per_output["r2"]) > 0.95
    printed = json.loads(cli("predict", run.path, "new", "--json").stdout)
    values = np.array([[each["value"]["price"], each["value"]["mass"]] for each in printed])
    assert (np.abs(values - list(new.values())) < [250, 0.0015]).all()
    images = torch.tensor(np.float32([Image.open(file) for file in new])).permute(0, 3, 1, 2)
    exported = torch.export.load(run.export("model.pt2")).module()(images)
    assert exported.detach().numpy() == pytest.approx(values, rel=1e-3, abs=1e-6)
    outputs = onnxruntime.InferenceSession(run.export()).get_outputs()
    assert [each.name for each in outputs] == ["values"]


def test_one_number_is_predicted_as_a_plain_value():
    labels = write_data("regression")
    run = train("regression", {"data.label_column": "price", "train.metric": "mae"})
    (prediction,) = run.predict("pictures/3.png")
    assert prediction.value == pytest.approx(labels["pictures/3.png"][0], abs=250)
    maes = [epoch.val_metrics["mae"] for epoch in run.history]
    assert run.result.best_epoch == 1 + maes.index(min(maes))
    with pytest.raises(InputError, match="top is for classes"):
        run.predict("pictures/3.png", top=2)


def test_thresholds_come_from_validation_and_never_from_the_scored_images():
    write_data("multilabel")
    # A model that has hardly trained needs other thresholds than a half.
    run = train("multilabel", {"train.epochs": 1, "train.optimizer.lr": 1e-4})
    chosen = run.result.validation.thresholds
    assert chosen != [0.5] * 3
    write_data("multilabel", "new.csv", count=40, folder="new", first=200)
    assert run.result.test.thresholds == run.evaluate("new.csv").thresholds == chosen


def test_other_data_is_scored_without_the_seen_images(task, empty_cache):
    run = train(task)
    write_data(task, "grown.csv", count=150)
    scores, data = run.evaluate("grown.csv"), RunFolder(run.path).manifest().outline.data
    assert scores.left_out == data.count("train") + data.count("validation")
    assert scores.metrics[MAIN[task]] > 0.95
    clear_cache()
    assert run.evaluate() == run.result.test


def test_targets_are_matched_by_name_in_other_data():
    write_data("regression")
    run, new = train("regression"), measured_pictures(30, "new", first=200)
    write_table("new.csv", "file,mass,price", [(name, *each[::-1]) for name, each in new.items()])
    assert run.evaluate("new.csv").metrics["r2"] > 0.95
    with pytest.raises(InputError, match="no column for the targets 'mass'"):
        run.evaluate("new.csv", overrides={"data.label_column": "price"})


def test_an_interrupted_run_predicts_and_resumes_exactly(task, monkeypatch):
    changes = {"train.epochs": 4, "data.augment": ["mixup"]}
    whole, save = train(task, changes, "whole"), Checkpointer.on_epoch_end

    def stop_after_two(self, trainer):
        save(self, trainer)
        if len(trainer.history.epochs) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(RunInterrupted) as interruption:  # noqa: PT012
        patch.setattr(Checkpointer, "on_epoch_end", stop_after_two)
        train(task, changes, "broken")
    stopped = interruption.value.run
    assert stopped.evaluate().thresholds == stopped.result.validation.thresholds
    resumed = resume("broken")
    assert untimed(resumed.history) == untimed(whole.history)
    assert resumed.result.test == whole.result.test
    torch.testing.assert_close(checkpoint_tensors("broken"), checkpoint_tensors("whole"))


def test_runs_are_shown_listed_compared_and_reported(task):
    good = train(task, {"data.augment": ["flip"]}, "runs/good")
    poor = train(task, {"train.epochs": 1, "train.optimizer.lr": 1e-6}, "runs/poor")
    ranking = compare([poor, good])
    assert [each.path for each in ranking.entries] == ["runs/good", "runs/poor"]
    assert not ranking.entries[1].is_within_noise
    name, output = {"multilabel": ("mAP", "green"), "regression": ("R²", "mass")}[task]
    shown = cli("show", good.path).stdout
    assert f"by validation {name}" in shown
    assert "without looking at the image" in shown
    assert "ccuracy" not in shown + cli("compare", good.path, poor.path).stdout
    assert cli("list").stdout.count(name) == 4
    page = good.report().read_text()
    assert f"Test {name}" in page
    assert f"<td>{output}</td>" in page
    assert f"Ranked by validation {name}" in report([good, poor]).read_text()


def test_the_diagnosis_names_a_run_that_cannot_learn(task):
    layers = [{"dense": 8}, {"dense": 8}, {"dense": "classes"}]
    with pytest.raises(RunFailedError, match=r"diverged.*train\.optimizer\.lr"):
        train(task, {"model.layers": layers, "train.optimizer": {"name": "sgd", "lr": 1e9}})
    sigmoids = [{"dense": {"units": 4, "activation": "sigmoid"}}] * 12
    with pytest.raises(RunFailedError, match="signal vanished"):
        train(task, {"model.layers": [*sigmoids, {"dense": "classes"}], "train.optimizer": "sgd"})
    assert train(task).result.diagnosis == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.metric": "accuracy"}, "the regression task has only r2, mae, rmse, loss"),
        ({"train.class_weights": "balanced"}, "not for regression"),
        ({"train.label_smoothing": 0.1}, "not for regression"),
        ({"data": {"source": "mnist"}}, "mnist has one class for each image"),
    ],
)
def test_settings_for_classes_are_refused_in_a_regression(changes, message):
    write_data("regression")
    with pytest.raises(InputError, match=message):
        check(spec_of("regression"), overrides=changes)


def test_a_later_run_starts_where_the_earlier_one_ended_although_its_numbers_shift():
    labels = write_data("regression")
    first = train("regression", out="first")
    labels |= measured_pictures(200, "more", first=200)
    dear = [(name, *each) for name, each in labels.items() if each[0] > 5000]
    write_table("labels.csv", "file,price,mass", dear)
    later = train("regression", {"model": {"from_run": "first"}, "train.optimizer.lr": 1e-9})
    before, after = (run.predict("more/200.png")[0].value for run in (first, later))
    assert after == pytest.approx(before, rel=1e-3)


def test_a_later_run_inherits_the_task_but_no_scaling_that_does_not_fit():
    labels = write_data("regression")
    write_table("labels.csv", "file,label", [(name, each[0]) for name, each in labels.items()])
    train("regression", {"data.label_column": "label"}, "first")
    write_table("labels.csv", "file,label", [(name, each[1]) for name, each in labels.items()])
    spec = spec_for("labels.csv") | {"model": {"from_run": "first"}}
    assert submit(spec, overrides=STEADY).result.test.metrics["r2"] > 0.9


def test_large_numbers_keep_their_digits_and_their_name():
    labels = measured_pictures()
    rows = [(name, 1.7e9 + each[0] / 100) for name, each in labels.items()]
    write_table("labels.csv", "file,moment", rows)
    run = train("regression", {"data.label_column": "moment"})
    assert run.predict(rows[3][0])[0].value == pytest.approx(rows[3][1], abs=3)
    write_table("new.csv", "file,mass", rows)
    with pytest.raises(InputError, match="has the column 'mass', and the model predicts 'moment'"):
        run.evaluate("new.csv")


def test_new_folders_of_tags_are_scored_a_picture_at_a_time():
    for folder, first in (("old", 0), ("new", 200)):
        pictures = tagged_pictures(folder=f"all-{folder}", first=first)
        for file, tags in pictures.items():
            for tag in tags:
                Path(folder, tag).mkdir(parents=True, exist_ok=True)
                shutil.copy(file, Path(folder, tag))
    run = train("multilabel", {"task": "multilabel", "data": spec_for("old")["data"]})
    scores = run.evaluate("new")
    assert scores.count == sum(map(bool, pictures.values()))
    assert scores.metrics["mean_average_precision"] > 0.99


def test_a_run_on_another_task_gives_only_its_features():
    write_data("multilabel")
    earlier = train("multilabel", out="first")
    write_data("regression", folder="more", first=200)
    later = train("regression", {"model": {"from_run": "first"}})
    assert later.result.test.metrics["r2"] > 0.95
    with pytest.raises(InputError, match="no score in common"):
        compare([earlier, later])


def test_auto_fits_a_head_to_frozen_features(task, hub_cache, monkeypatch):
    monkeypatch.setitem(vars(MOBILENET), "sides", range(64, 65))
    supply_random_weights(hub_cache, MOBILENET.name.removeprefix("timm/"))
    changes = {"model": "auto", "train": {"epochs": 1}, "data.size": 72}
    run = submit(spec_of(task), overrides=changes)
    assert RunFolder(run.path).trials()[run.result.best_trial - 1].stage.name == "head"
    assert run.result.test.metrics[MAIN[task]] > run.result.test.baselines[MAIN[task]]
    assert f"metric: {MAIN[task]}" in Path(run.path, "best.yaml").read_text()


def test_a_backbone_is_never_left_below_its_fitted_head(task, pretrained):
    run = submit(spec_of(task), overrides={"model": pretrained, "train": {"epochs": 2}})
    assert run.result.validation.metrics[MAIN[task]] >= run.history[0].value(MAIN[task]) > 0.9


@pytest.mark.parametrize("metric", ["f1", "auc"])
def test_classes_can_be_chosen_by_f1_or_auc(metric):
    spec = spec_for() | {"data": {"source": "mnist", "limit": 600, "test": False}}
    result = submit(spec, overrides={"train.metric": metric, "train.epochs": 3}).result
    scores = [epoch.val_metrics[metric] for epoch in result.history]
    assert result.validation.metrics[metric] == max(scores) > 0.7
