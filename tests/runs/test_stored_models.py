"""Stored runs of a backbone and of a user's module. They must open and resume."""

import json

import pytest
import torch
from helpers import checkpoint_tensors, cli
from test_stored_runs import copy_of, holds

from orchestrator import load_run, resume
from orchestrator.data.dataset import load_dataset
from orchestrator.runs.folder import RunFolder

NAMES = ["backbone", "module"]


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_opens_whole(name):
    run = copy_of(1, name)
    stored = json.loads((run / "result.json").read_text())
    assert holds(json.loads(cli("show", run, "--json").stdout), stored)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_model_gives_its_recorded_scores(name):
    run = load_run(copy_of(1, name), trust_code=True)
    scores, recorded = run.evaluate(), run.result.test
    assert scores.count == recorded.count
    assert scores.loss == pytest.approx(recorded.loss, rel=1e-4)
    assert scores.accuracy == pytest.approx(recorded.accuracy, abs=3e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_model_predicts_as_well_as_it_scored(name):
    run = load_run(copy_of(1, name), trust_code=True)
    test = load_dataset(RunFolder.open(run.path).spec.data).test
    answers = [int(each.label) for each in run.predict(test.pool.images[test.rows])]
    accuracy = (test.pool.labels[test.rows] == answers).mean()
    assert accuracy == pytest.approx(run.result.test.accuracy, abs=3e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_goes_on_from_its_weights(name):
    before = load_run(copy_of(1, name)).result.history
    after = resume(name, epochs=4, trust_code=True).result.history
    assert (after[:2], len(after)) == (before, 4)
    assert after[3].train_loss < after[2].train_loss < before[0].train_loss
    assert after[3].train_loss < before[1].train_loss


def test_only_parameters_that_left_muon_start_their_optimizer_state_again():
    stored = checkpoint_tensors(copy_of(1, "backbone"))
    resume("backbone", epochs=3)
    now, steps = checkpoint_tensors("backbone"), stored["optimizer/backbone.head.weight.steps"] / 2
    assert "optimizer/backbone.pos_embed.velocity" in set(stored) - set(now)
    assert now["optimizer/backbone.pos_embed.steps"] == steps
    assert now["optimizer/backbone.head.weight.steps"] == 3 * steps
    assert all(torch.isfinite(each).all() for each in now.values())
