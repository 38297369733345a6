"""A stored model's calibration, operating point and marks hold wherever it is used."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import digits, tiny
from painted import blotches, spec_for, tagged_pictures, write_table
from PIL import Image
from test_stored_runs import copy_of
from typer.testing import CliRunner

from orchestrator import InputError, check, load_run, resume, set_threshold, submit
from orchestrator.cli.app import app
from orchestrator.data.conversion import fitted_array
from orchestrator.data.run_images import dataset_of
from orchestrator.inference.predictor import Predictor, SavedModel, read_final_model, store_model
from orchestrator.inference.resizing import PillowResize
from orchestrator.inference.unfamiliar import Gaussian
from orchestrator.reporting.predictions import as_csv
from orchestrator.runs.folder import RunFolder

CPU = torch.device("cpu")
MODULE = """
from torch import nn
def net(classes):
    return nn.Sequential(nn.Conv2d(1, 16, 7, 4), nn.ReLU(), nn.Flatten(), nn.Linear(576, classes))
"""


@pytest.fixture(scope="module")
def images():
    return digits(1200)[0]


@pytest.fixture(scope="module")
def nines(tmp_path_factory, images):
    """A run that tells a rare `nine` from `other` digits, and whose labels are smoothed."""
    home, labels = tmp_path_factory.mktemp("nines"), digits(1200)[1]
    np.savez(home / "data.npz", x=images, y=np.where(labels == 9, "nine", "other"))
    data = {"source": "npz", "path": str(home / "data.npz"), "validation": 0.3, "test_share": 0.3}
    # In fewer epochs it would not learn to answer `nine` at all.
    spec = tiny({"data": data, "train.label_smoothing": 0.3, "train.epochs": 6})
    return submit(spec, out=home / "run")


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def held_out(run, split="test"):
    part = getattr(dataset_of(RunFolder(run.path)), split)
    return np.array(part.pool.images[part.rows]), part.pool.labels[part.rows]


def as_batch(images):
    return torch.tensor(images).permute(0, 3, 1, 2).float().contiguous()


def test_confidence_is_calibrated_and_the_labels_are_as_before(nines):
    images, _ = held_out(nines)
    predictions, test = nines.predict(images), nines.result.test
    with torch.no_grad():
        raw = Predictor(RunFolder(nines.path), CPU).model(as_batch(images)).exp().max(dim=1)
    assert [each.label for each in predictions] == [nines.result.classes[i] for i in raw.indices]
    assert test.accuracy - raw.values.mean() > 0.04
    assert np.mean([each.confidence for each in predictions]) == pytest.approx(
        test.accuracy, abs=0.03
    )
    assert max(test.metrics["ece"], nines.result.validation.metrics["ece"]) < 0.05


def test_a_stored_run_keeps_its_answers(images):
    run = load_run(copy_of(1, "finished"))
    with torch.no_grad():
        raw = Predictor(RunFolder(run.path), CPU).model(as_batch(images[..., None])).exp()
    predictions = run.predict(images)
    assert [each.confidence for each in predictions] == pytest.approx(raw.amax(1), abs=1e-6)
    assert not any(each.unfamiliar for each in predictions)


def test_the_summary_of_two_classes_gives_each_recall(nines):
    (found, missed), _ = nines.result.test.confusion
    assert f"nine: recall {found / (found + missed):.1%} (" in command("show", nines.path)


def test_an_operating_point_holds_in_every_use_and_can_be_removed(nines):
    shown = command("threshold", shutil.copytree(nines.path, "run"), "nine", "--recall", "95%")
    run, (images, labels) = load_run("run"), held_out(nines)
    point, chosen_on = run.result.test.operating_point, run.result.validation.operating_point
    assert chosen_on.recall >= 0.95
    assert point.threshold == chosen_on.threshold < 0.5
    assert (
        point.recall_interval[0] < point.recall > nines.result.test.confusion[0][0] / point.images
    )
    assert f"nine: recall {point.recall:.1%}" in shown
    assert run.evaluate() == run.result.test

    predictions = run.predict(images, top=2)
    said = np.array([each.label == "nine" for each in predictions])
    assert said.tolist() == [dict(each.top)["nine"] >= point.threshold for each in predictions]
    assert (said[labels == 0].mean(), (labels[said] == 0).mean()) == (point.recall, point.precision)

    session = onnxruntime.InferenceSession(run.export())
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["operating_point"])["label"]
        == "nine"
    )
    large = np.stack([Image.fromarray(each[..., 0]).resize((75, 50)) for each in images])[..., None]
    large[::2] = 255 - large[::2]
    outputs = session.run(
        ["label", "confidence", "unfamiliar"], {"images": as_batch(large).numpy()}
    )
    expected = run.predict(large)
    assert outputs[0].tolist() == [run.result.classes.index(each.label) for each in expected]
    assert outputs[1] == pytest.approx([each.confidence for each in expected], abs=2e-3)
    assert outputs[2].tolist() == [each.unfamiliar for each in expected]

    plain = set_threshold(run, None).result
    assert (plain.test, plain.validation) == (nines.result.test, nines.result.validation)
    assert "since model.onnx; write it again" in plain.notes[-1]


def test_an_operating_point_outlasts_more_epochs_and_says_when_it_may_miss(nines):
    set_threshold(shutil.copytree(nines.path, "run"), "nine", recall=0.99)
    result = resume("run", epochs=7).result
    assert result.validation.operating_point.recall == 1
    assert "rests on only 25 of the validation images, and 99 are needed" in result.notes[-1]


def test_one_tag_gets_its_operating_point_from_the_spec():
    write_table("tags.csv", "file,tags", [(k, ";".join(v)) for k, v in tagged_pictures().items()])
    spec = spec_for("tags.csv", validation=0.4)
    barely = {"train.epochs": 1, "train.optimizer.lr": 1e-4}
    wanted = {"train.operating_point": {"label": "red", "recall": "90%"}}
    plain, moved = (submit(spec, overrides=barely | each).result for each in ({}, wanted))
    red, point = moved.classes.index("red"), moved.validation.operating_point
    assert point.recall == moved.validation.per_output["recall"][red] >= 0.9
    expected = [*plain.test.thresholds[:red], point.threshold, *plain.test.thresholds[red + 1 :]]
    assert moved.test.thresholds == expected


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"label": "nein", "recall": 0.9}, "no class 'nein'; "),
        ({"label": "nine"}, "either a recall or a precision"),
        ({"label": "nine", "recall": 0.9, "precision": 0.9}, "either a recall or a precision"),
        ({"label": "nine", "recall": 95}, "such as 95%; not 95"),
        ({"label": "nine", "precision": "high"}, "such as 95%; not high"),
    ],
)
def test_an_operating_point_that_cannot_be_is_refused_before_any_work(nines, point, message):
    with pytest.raises(InputError, match=message):
        check(nines.path / "spec.yaml", overrides={"train.operating_point": point})
    with pytest.raises(InputError, match=message):
        set_threshold(nines, **point)
    assert load_run(nines.path) == nines


@pytest.mark.parametrize("kind", ["layers", "module", "regression", "multilabel"])
def test_shuffled_pixels_are_unfamiliar_though_as_bright_as_digits(kind, images):
    labels = digits(1200)[1][:500]
    targets = {"regression": labels / 3, "multilabel": np.stack([labels > 4, labels % 2], axis=1)}
    np.savez("data.npz", x=images[:500], y=targets.get(kind, labels))
    spec = tiny({"data": {"source": "npz", "path": "data.npz", "test": False}})
    if kind in targets:
        spec["task"] = kind
    elif kind == "module":
        Path("net.py").write_text(MODULE)
        spec["model"] = {"module": "net.py:net"}
    run, new = submit(spec), images[700:].copy()
    assert np.mean([each.unfamiliar for each in run.predict(new)]) < 0.1
    inner = new[:, 2:-2, 2:-2]
    inner[:] = (
        np.random.default_rng(0).permuted(inner.reshape(500, -1), axis=1).reshape(inner.shape)
    )
    rows = csv.DictReader(io.StringIO(as_csv(run.predict(new))))
    assert np.mean([row["unfamiliar"] == "true" for row in rows]) > 0.8


def test_an_odd_picture_does_not_become_a_stored_direction():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(200, 3, generator=generator) @ torch.randn(3, 400, generator=generator)
    points[0] = torch.randn(400, generator=generator)
    stored = Gaussian.fit(F.normalize(points), directions=10, noise=0.02)
    # This is how like each point the best blend of the stored directions is.
    likeness = (F.normalize(points) @ stored.directions).norm(dim=1)
    assert likeness[0] < 0.3 < 0.99 < likeness[1:].min()


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_the_exports_resizing_is_pillows(resize):
    generator = np.random.default_rng(0)
    for size in [(20, 28), (20, 90), (61, 28), (1, 9), *generator.integers(3, 200, (30, 2))]:
        image = generator.integers(0, 256, (*size, 3), np.uint8)
        ours = PillowResize(20, 28, resize)(as_batch(image[None]))
        gaps = (ours - as_batch(fitted_array(image, (3, 20, 28), resize, None)[None])).abs()
        assert gaps.max() <= 2  # Each direction may round an exact half otherwise.
        assert gaps.mean() < 0.3


def test_an_ensemble_with_a_backbone_is_exported_whole(images):
    args = {"embed_dim": 32, "depth": 1, "num_heads": 2, "img_size": 28, "patch_size": 7}
    backbone = {"backbone": "timm/test_vit", "input_size": 28, "args": args, "pretrained": False}
    first, second = (RunFolder(submit(tiny(each)).path) for each in ({"model": backbone}, {}))
    # Joining two plain runs by hand spares the start of Ray.
    (card, weights, _), other = read_final_model(first), read_final_model(second)
    weights |= {f"1{name[1:]}": each for name, each in other.weights.items() if name[0] == "0"}
    card = card.model_copy(update={"members": card.members + other.card.members})
    store_model(SavedModel(card, weights, first.weights_file), first)

    run = load_run(first.path)
    program = torch.export.load(run.export("model.pt2", answers=True)).module()
    pictures = [Image.fromarray(each).resize((41, 33)) for each in images[:20]]
    pictures += [blotches(seed).convert("L").resize((41, 33)) for seed in range(5)]
    found, expected = program(as_batch(np.stack(pictures)[..., None])), run.predict(pictures)
    assert list(map(str, found["label"].tolist())) == [each.label for each in expected]
    assert found["confidence"].tolist() == pytest.approx([e.confidence for e in expected], abs=5e-3)
    assert found["unfamiliar"].tolist() == [each.unfamiliar for each in expected]
    assert (found["unfamiliar"][:20].sum() < 10, found["unfamiliar"][20:].all()) == (True, True)
