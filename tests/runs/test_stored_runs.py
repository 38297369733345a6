"""Runs that earlier releases stored. They must open and resume; never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, cli, stored_validation

from orchestrator import load_run, resume
from orchestrator.data.dataset import load_dataset
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import FORMAT

STORED = ROOT / "tests" / "stored_runs"
pytestmark = pytest.mark.parametrize("version", range(1, FORMAT + 1))


def holds(new, old):
    """Whether a record has all that an older one had; it may have gained fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


def copy_of(version, name):
    return shutil.copytree(STORED / f"format-{version}" / name, Path(name))


@pytest.mark.parametrize("name", ["finished", "interrupted", "search", "pbt"])
def test_a_stored_run_opens_whole(version, name):
    run = copy_of(version, name)
    stored, shown = json.loads((run / "result.json").read_text()), cli("show", run, "--json")
    assert holds(json.loads(shown.stdout), stored)
    assert f"{stored['validation']['accuracy']:.2%}" in cli("show", run).stdout


@pytest.mark.parametrize("name", ["finished", "search", "pbt"])
def test_a_stored_model_gives_its_recorded_scores(version, name):
    folder = RunFolder.open(copy_of(version, name))
    result, dataset = load_run(folder.path).result, load_dataset(folder.spec.data)
    for split in ("validation", "test"):
        scores = Predictor(folder, torch.device("cpu")).evaluate(getattr(dataset, split))
        assert scores.loss == pytest.approx(getattr(result, split).loss, rel=1e-4)
        assert scores.accuracy == pytest.approx(getattr(result, split).accuracy, abs=3e-4)


@pytest.mark.parametrize("name", ["finished", "search", "pbt"])
def test_a_stored_model_predicts_as_well_as_it_scored(version, name):
    folder = RunFolder.open(copy_of(version, name))
    run, test = load_run(folder.path), load_dataset(folder.spec.data).test
    answers = [int(each.label) for each in run.predict(test.pool.images[test.rows])]
    accuracy = (test.pool.labels[test.rows] == answers).mean()
    assert accuracy == pytest.approx(run.result.test.accuracy, abs=3e-4)


def test_a_stored_run_that_was_interrupted_gives_its_best_model(version):
    folder = RunFolder.open(copy_of(version, "interrupted"))
    recorded = folder.stored_result().validation
    assert stored_validation(folder).loss == pytest.approx(recorded.loss, rel=1e-4)


@pytest.mark.parametrize(("name", "epochs"), [("interrupted", None), ("finished", 4)])
def test_a_stored_run_goes_on_from_its_weights(version, name, epochs):
    before = load_run(copy_of(version, name)).result.history
    after = resume(name, epochs=epochs).result.history
    assert (after[:2], len(after)) == (before, 4)
    assert after[2].train_loss < before[1].train_loss * 1.1 < before[0].train_loss


def test_a_stored_search_runs_only_its_missing_trial_and_takes_more(version):
    folder = RunFolder.open(copy_of(version, "search"))
    before = folder.trials()
    (loser,) = {1, 2, 3} - set(folder.stored_result().members)
    shutil.rmtree(folder.trial(loser).path)
    folder.result_file.unlink()
    assert [trial.id for trial in resume("search", trials=4).result.trials] == [1, 2, 3, 4]
    assert all(trial in folder.trials() for trial in before if trial.id != loser)
