"""Ranking runs by their own metric, and telling whether their scores compare at all."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, digits, tiny, write_pictures

from orchestrator import InputError, compare, report, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.runs.folder import RunFolder


def edit_json(file, change):
    record = json.loads(Path(file).read_text())
    change(record)
    Path(file).write_text(json.dumps(record))


def set_digests(run, source, split):
    digests = {"source_digest": source, "split_digest": split}
    edit_json(f"{run}/run.json", lambda record: record["outline"]["data"].update(digests))


@pytest.fixture
def by_loss():
    """Heavy label smoothing costs much loss and little accuracy."""
    spec = tiny({"train.metric": "loss", "data.limit": 2000, "data.validation": 0.5})
    smooth = submit(spec, overrides={"train.label_smoothing": 0.7, "train.epochs": 8}, out="smooth")
    plain = submit(spec, overrides={"train.epochs": 1}, out="plain")
    assert smooth.result.validation.accuracy > plain.result.validation.accuracy
    return smooth, plain


def test_runs_are_ranked_and_judged_by_their_loss_in_every_output(by_loss):
    comparison = json.loads(cli("compare", "smooth", "plain", "--json").stdout)
    first, second = comparison["entries"]
    assert (comparison["metric"], first["path"], second["is_within_noise"]) == (
        "loss",
        "plain",
        False,
    )
    assert first["validation_score"] == by_loss[1].result.validation.loss
    for text in (cli("compare", "smooth", "plain").stdout, report(by_loss).read_text()):
        assert "Ranked by validation loss" in text
        assert f"{first['validation_score']:.4f}" in text
    assert compare(["plain", "plain"]).entries[1].is_within_noise

    edit_json("smooth/result.json", lambda record: record["validation"].pop("loss_std"))
    assert "unknown whether the gap" in compare(by_loss).notes[0]


def test_the_spread_of_the_loss_is_that_of_the_images():
    run = submit(tiny())
    edit_json(run.path / "model.json", lambda card: card.pop("calibration"))  # As the loss is.
    split = load_dataset(RunFolder(run.path).spec.data).validation
    answers = run.predict(split.pool.images[split.rows], top=10)
    labels = split.pool.labels[split.rows]
    shares = [dict(each.top)[str(label)] for each, label in zip(answers, labels, strict=True)]
    assert run.result.validation.loss_std == pytest.approx(np.log(shares).std(), rel=1e-3)


def test_runs_with_different_metrics_are_ranked_by_accuracy_and_told_so(by_loss):
    comparison = compare([*by_loss, submit(tiny({"train.epochs": 1}))])
    assert (comparison.metric, comparison.entries[0].path) == ("accuracy", "smooth")
    assert "differ in train.metric (accuracy, loss)" in comparison.notes[0]


def test_a_small_class_widens_the_noise_of_balanced_accuracy():
    images, labels = digits(1600, 2)
    rows = np.flatnonzero((labels == 0) | (np.arange(1600) < 16))
    np.savez("skewed.npz", x=images[rows], y=labels[rows])
    data = {"source": "npz", "path": "skewed.npz", "validation": 0.3}
    for name in ("a", "b"):
        submit(tiny({"data": data, "train.metric": "balanced_accuracy"}), out=name)

    def set_confusion(run, confusion):
        recalls, count = np.diag(confusion) / np.sum(confusion, axis=1), int(np.sum(confusion))
        scores = {"accuracy": np.trace(confusion) / count, "balanced_accuracy": recalls.mean()}
        scores |= {"confusion": confusion, "count": count}
        edit_json(f"{run}/result.json", lambda record: record["validation"].update(scores))

    # The gap in accuracy is far outside noise, but that in balanced accuracy rests on one image.
    set_confusion("a", [[216, 0], [1, 1]])
    set_confusion("b", [[180, 36], [0, 2]])
    first, second = compare(["a", "b"]).entries
    assert (first.path, second.is_within_noise) == ("b", True)


@pytest.mark.parametrize(
    ("digests", "note"),
    [
        (("files", "split"), None),
        (("files", "another split"), "used other data"),
        (("other files", "split"), "used other data"),
        (("files", None), "may have split it differently"),
    ],
)
def test_the_same_files_at_another_size_are_the_same_data(digests, note):
    write_pictures(Path("pictures"), 60, "ab")
    for size in (16, 28):
        data = {"source": "folder", "path": "pictures", "size": size}
        submit(tiny({"data": data}), out=f"at{size}")
    set_digests("at16", "files", "split")
    set_digests("at28", *digests)
    comparison = compare(["at16", "at28"])
    assert comparison.entries[1].is_comparable == (note is None)
    assert note is None or note in comparison.notes[0]


def test_built_in_data_compares_across_sizes_and_releases_but_not_across_splits():
    submit(tiny(), out="earlier")
    set_digests("earlier", None, None)
    for changes, is_comparable in (({"data.size": 20}, True), ({"data.split_seed": 1}, False)):
        set_digests((run := submit(tiny(changes))).path, None, "split")
        assert compare(["earlier", run]).entries[1].is_comparable == is_comparable


@pytest.mark.parametrize("function", [compare, report])
def test_no_runs_are_bad_input(function):
    with pytest.raises(InputError, match="there are no runs to"):
        function([])
