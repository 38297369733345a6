"""`audit` finds planted label errors and near duplicates, and changes no file."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import digits, supply_random_weights
from painted import (
    RGB,
    blotches,
    measured_pictures,
    paint,
    save,
    spec_for,
    swatch,
    tagged_pictures,
    write_table,
)
from typer.testing import CliRunner

from orchestrator import InputError, audit
from orchestrator.auditing import features
from orchestrator.auditing.out_of_fold import predict_out_of_fold
from orchestrator.cli.app import app
from orchestrator.data.decoding import quietly
from orchestrator.search.candidates import KnownBackbone
from orchestrator.training.frozen import FrozenLayers


def test_changed_digits_come_first_with_their_index_and_true_label():
    images, true = digits(600)
    labels, changed = true.copy(), np.arange(7, 600, 31)
    labels[changed] = (true[changed] + 3) % 10
    np.savez(
        "d.npz",
        x_train=images[:450],
        y_train=labels[:450],
        x_test=images[450:],
        y_test=labels[450:],
    )
    result = audit("d.npz")
    top = result.label_errors[: len(changed)]
    rows = [each.index + 450 * (each.split == "test") for each in top]
    assert len(set(rows) & set(changed)) >= 0.85 * len(changed)
    assert [each.label for each in top] == [str(labels[row]) for row in rows]
    assert sum(x.suggested == str(true[row]) for x, row in zip(top, rows, strict=True)) >= 17
    assert {"train", "test"} <= {each.split for each in top}
    scores = [each.score for each in result.label_errors]
    assert scores == sorted(scores, reverse=True)
    assert (result.images, result.notes) == (600, [])


def test_the_test_labels_have_no_say_in_which_training_labels_are_suspect():
    images, labels = digits(400)
    found = []
    for name, shift in (("a.npz", 0), ("b.npz", 1)):
        test = {"x_test": images[200:], "y_test": (labels[200:] + shift) % 10}
        np.savez(name, x_train=images[:200], y_train=labels[:200], **test)
        found.append([(x.index, x.score) for x in audit(name).label_errors if x.split != "test"])
    assert found[0] == found[1] != []


def test_the_command_gives_a_table_json_and_a_page_and_changes_no_file():
    paint("data/{}", 20)
    save("data/red/<b>&[bold].png", swatch("green", 1))
    before = {file: file.read_bytes() for file in Path("data").rglob("*.*")}
    found = json.loads(CliRunner().invoke(app, ["audit", "data", "--json"]).stdout)
    (error,) = found["label_errors"]
    assert list(error) == ["path", "index", "split", "label", "suggested", "score"]
    assert (error["label"], error["suggested"]) == ("red", "green")
    assert not Path("audit.html").exists()
    assert "red/<b>&[bold].png" in CliRunner().invoke(app, ["audit", "data"]).stdout
    page = Path("audit.html").read_text()
    assert 'value="red/&lt;b&gt;&amp;[bold].png"' in page
    assert "<b>&[" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert before == {file: file.read_bytes() for file in Path("data").rglob("*.*")}

    audit("data", out="audit.html")
    Path("mine.html").write_text("<p>Mine")
    with pytest.raises(InputError, match="is not a review page"):
        audit("data", out="mine.html")


def test_pictures_that_are_left_out_are_not_audited_and_stay_on_the_page_s_list():
    paint("data/{}", 20)
    save("data/red/wrong.png", swatch("green", 1))
    Path("list.txt").write_text("red/wrong.png")
    result = audit("data", overrides={"data.leave_out": "list.txt"}, out="audit.html")
    assert (result.images, result.label_errors) == (40, [])
    assert 'data-earlier="[&#34;red/wrong.png&#34;]"' in Path("audit.html").read_text()


def test_a_wrong_tag_is_found():
    tags = tagged_pictures(96) | {"pictures/1.png": ["blue", "red"], "pictures/3.png": ["red"]}
    write_table("tags.csv", "path,tags", [(file, ";".join(each)) for file, each in tags.items()])
    assert {each.path: each.suggested for each in audit("tags.csv").label_errors} == {
        "pictures/1.png": ["red"],
        "pictures/3.png": ["green", "red"],
    }


def test_a_number_in_a_wrong_unit_is_found_and_does_not_spoil_the_others():
    prices = {file: price for file, (price, _) in measured_pictures(120).items()}
    true = prices["pictures/5.png"]
    write_table("prices.csv", "path,price", (prices | {"pictures/5.png": true * 1000}).items())
    first, *others = audit(spec_for("prices.csv") | {"task": "regression"}).label_errors
    assert (first.path, first.suggested) == ("pictures/5.png", pytest.approx(true, abs=300))
    assert len(others) < 5


def test_a_group_does_not_vouch_for_its_own_labels():
    rows = [(file, colour, file) for file, colour in paint("{}", 30).items()]
    for index in range(12):  # Only their own group shows that such a picture is called red.
        save(f"odd/{index}.png", swatch("green", index) // 2 + np.uint8([0, 120, 210]))
        rows.append((f"odd/{index}.png", "red", "one"))
    write_table("labels.csv", "path,label,patient", rows)
    found = audit(spec_for("labels.csv", group_column="patient")).label_errors
    assert {each.path for each in found} == {f"odd/{index}.png" for index in range(12)}
    assert not audit(spec_for("labels.csv", group_column=False)).label_errors


def test_a_class_of_one_picture_is_not_judged():
    paint("data/{}", 10)
    paint("data/{}", 1, ["blue"])
    result = audit("data")
    assert not result.label_errors
    assert re.search("not checked.*: blue", result.notes[0])


def test_no_image_s_prediction_depends_on_a_label_of_its_own_fold():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(200, 5, generator=generator)
    targets, folds = points[:, :1].sin(), np.arange(200) % 10
    before = predict_out_of_fold(points, targets, folds, quietly)
    targets[0] += 0.3
    moved = (predict_out_of_fold(points, targets, folds, quietly) - before).abs()[:, 0]
    assert moved[folds == folds[0]].max() < 1e-3 < moved.max()
    assert (before - targets).square().mean() < 0.1 * targets.var()


def test_a_crop_and_a_plain_copy_across_splits_are_found_and_a_crop_within_one_is_not():
    for seed in range(120):
        save(f"data/{'test' if seed < 20 else 'train'}/{'ab'[seed % 2]}/{seed}.png", blotches(seed))
    save("data/test/a/crop.png", blotches(40).crop((2, 1, 47, 46)))
    save("data/test/a/twice.png", blotches(2).crop((2, 1, 47, 46)))
    save("data/test/a/copy.png", blotches(50))
    result = audit(spec_for(size=48))
    assert list(map(sorted, result.near_duplicates)) == [
        ["test/a/crop.png", "train/a/40.png"],
        ["test/a/copy.png", "train/a/50.png"],
    ]
    assert "only by their edges and colours" in result.notes[0]  # Tests have no weights.


def test_photos_pass_through_the_backbone_only_once(hub_cache, monkeypatch):
    supply_random_weights(hub_cache, name := "test_resnet.r160_in1k")
    monkeypatch.setattr(features, "DINOV2_S", KnownBackbone(f"timm/{name}", 1, range(0), 1, 0))
    monkeypatch.setattr(features, "_SIDES", {32: 1000})
    for index, colour in enumerate([*RGB] * 12):
        save(f"data/{colour if index else 'blue'}/{index}.png", swatch(colour, index, side=32))
    result = audit("data")
    assert [(x.path, x.suggested) for x in result.label_errors] == [("blue/0.png", "red")]
    assert not result.notes
    assert not result.near_duplicates
    monkeypatch.delattr(FrozenLayers, "_compute")
    assert audit("data") == result


@pytest.mark.parametrize("pixels", ["blank", "random"])
def test_the_smallest_and_the_emptiest_data_is_audited(pixels):
    images = np.random.default_rng(0).integers(0, 256, (6, 2, 2), np.uint8) * (pixels == "random")
    splits = {"train": images[:4], "val": images[4:5] + 1, "test": images[5:] + 2}
    arrays = {f"x_{name}": each for name, each in splits.items()}
    np.savez("d.npz", **arrays, y_train=[0, 1, 0, 1], y_val=[0], y_test=[1])
    assert audit("d.npz").images == 6
