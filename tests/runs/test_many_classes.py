"""Records grow with the number of classes, and not with its square."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, tiny

from orchestrator import load_run, submit
from orchestrator.reporting.live import SearchView, TrainingView
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import History
from orchestrator.runs.statistics import class_scores, commonest_confusions
from orchestrator.storage import files


def train_on_patterns(classes):
    """Each class is a random pattern under noise. Returns the run, its test images and labels."""
    random = np.random.default_rng(0)
    patterns, arrays = random.uniform(0, 255, (classes, 6, 6)), {}
    for split, copies in {"train": 4, "val": 1, "test": 2}.items():
        labels = np.tile(np.arange(classes), copies)
        images = patterns[labels] + random.normal(0, 75, (len(labels), 6, 6))
        arrays |= {f"x_{split}": images.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    np.savez("patterns.npz", **arrays)
    changes = {
        "data": {"source": "npz", "path": "patterns.npz"},
        "model.layers": [{"dense": "classes"}],
        "train": {"epochs": 2, "batch_size": 256, "optimizer": {"lr": 0.05}},
    }
    return submit(tiny(changes), out="run"), arrays["x_test"], arrays["y_test"]


def count_answers(run, images, labels):
    answers = [int(each.label) for each in run.predict(images)]
    return Counter(zip(labels.tolist(), answers, strict=True))


@pytest.mark.slow
def test_five_thousand_classes_have_small_records_and_exact_scores_for_each_class():
    run, images, labels = train_on_patterns(5000)
    header = int.from_bytes(Path("run/checkpoint.safetensors").read_bytes()[:8], "little")
    sizes = [file.stat().st_size for file in Path("run").glob("*.json")]
    assert max(header, *sizes, len(cli("show", "run", "--json").stdout)) < 1e6

    cells, test = count_answers(run, images, labels), load_run("run").result.test
    answered = Counter(answer for _, answer in cells.elements())
    assert (test.confusion, 0.05 < test.accuracy < 0.95) == (None, True)
    for number, each in enumerate(class_scores(test, run.result.classes)):
        correct = cells[number, number]
        assert (each.recall, each.images) == (correct / 2, 2)
        assert each.precision == (correct / answered[number] if answered[number] else None)
    mistakes = sorted((-n, truth, said) for (truth, said), n in cells.items() if truth != said)
    expected = [(str(truth), str(said), -n) for n, truth, said in mistakes[:10]]
    assert commonest_confusions(test, run.result.classes, 10) == expected

    shown, page = cli("show", "run").stdout, run.report().read_text()
    assert ("Weakest classes" in shown, "Taken for" in shown) == (True, True)
    assert ("Precision and recall" in page, "Most often confused" in page) == (True, True)


@pytest.mark.parametrize("classes", [30, 500])
def test_a_few_hundred_classes_keep_their_whole_matrix(classes):
    run, images, labels = train_on_patterns(classes)
    cells = count_answers(run, images, labels)
    matrix = [[cells[truth, answer] for answer in range(classes)] for truth in range(classes)]
    assert json.loads(Path("run/result.json").read_text())["test"]["confusion"] == matrix
    assert Path("run/result.json").stat().st_size < 5e6
    assert 'alt="Confusion matrix"' in run.report().read_text()


def test_a_large_matrix_from_an_earlier_release_opens_whole():
    run, images, labels = train_on_patterns(600)
    cells = count_answers(run, images, labels)
    stored = json.loads(Path("run/result.json").read_text())
    matrix = [[cells[truth, answer] for answer in range(600)] for truth in range(600)]
    del stored["test"]["per_class"], stored["test"]["loss_std"]
    stored["test"]["confusion"] = matrix
    Path("run/result.json").write_text(json.dumps(stored))
    dense, classes = load_run("run").result.test, run.result.classes
    assert dense.confusion == matrix
    assert class_scores(dense, classes) == class_scores(run.result.test, classes)
    assert commonest_confusions(dense, classes, 9) == commonest_confusions(
        run.result.test, classes, 9
    )


def test_the_live_console_reads_a_record_again_only_when_it_has_changed(monkeypatch):
    folder = RunFolder(submit(tiny()).path)
    history, trial_file = folder.history(), folder.trial(1).record_file
    trial_file.parent.mkdir(parents=True)
    files.write_record(folder.history_file, History())
    files.write_record(trial_file, Trial(id=1, status="running", params={}))
    views, read, read_bytes = (TrainingView(folder), SearchView(folder)), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda file: read.append(file) or read_bytes(file))

    assert [list(view.update()) for view in views] == [[], []]
    assert not {folder.history_file, trial_file} & set(read)
    files.write_record(folder.history_file, history)
    files.write_record(trial_file, Trial(id=1, status="finished", params={}, history=history))
    assert [len(list(view.update())) for view in views] == [2, 1]
