"""One sweep on one Ray: runs side by side, a run that kills its worker, and searches over folds."""

import os
from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers import tiny

import orchestrator
from orchestrator.devices.threads import usable_threads
from orchestrator.launchers.ray.private import PrivateRay
from orchestrator.runs.folder import RunFolder
from orchestrator.workflows import packing

pytestmark = pytest.mark.skipif(
    usable_threads() < 2, reason="runs share cores only if there are two"
)

FATAL = """
import os
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Flatten(), nn.Linear(784, classes))

    def forward(self, images):
        if os.getpid() != {pid} and not os.path.exists("{marker}"):
            open("{marker}", "w").close()
            os._exit(1)
        return super().forward(images)
"""
SEARCH = {"trials": 4, "space": {"train.optimizer.lr": {"loguniform": [1e-6, 1e-2]}}}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder, starts, start = tmp_path_factory.mktemp("sweep"), [], PrivateRay._start_driver
    code = FATAL.format(pid=os.getpid(), marker=folder / "died")
    (folder / "net.py").write_text(code)
    specs = [
        tiny({"name": "plain", "repeats": 2}),
        tiny({"name": "dies_once", "model": {"module": f"{folder}/net.py:Net"}}),
        tiny({"name": "search", "data.folds": 3, "tune": SEARCH, "ensemble": 3}),
        tiny({"name": "folds", "data.folds": 2, "ensemble": 2}),
    ]
    with pytest.MonkeyPatch.context() as patch:
        # Runs as short as these would otherwise not repay Ray's start.
        patch.setattr(packing, "count_side_by_side", lambda seconds, pool: len(seconds))
        patch.setattr(PrivateRay, "_start_driver", lambda self: starts.append(1) or start(self))
        sweep = orchestrator.submit(specs, out=folder / "all")
    return {run.path.name: run for run in sweep.runs}, len(starts)


def test_ray_starts_once(swept):
    assert swept[1] == 1


def test_a_run_beside_others_scores_as_it_does_alone_on_as_many_threads(swept):
    member, threads = swept[0]["plain.seed1"], torch.get_num_threads()
    placement = RunFolder(member.path).manifest().placement
    assert placement.threads < threads
    torch.set_num_threads(placement.threads)
    try:
        alone = orchestrator.submit(tiny({"seed": 1}))
    finally:
        torch.set_num_threads(threads)
    assert alone.result.validation == member.result.validation


def test_a_run_whose_worker_died_was_carried_on(swept):
    run = swept[0]["dies_once"]
    assert Path(run.path.parents[1], "died").exists()
    assert (run.result.status, len(run.history)) == ("finished", 2)


def test_a_search_ranks_by_the_mean_of_the_folds_and_prunes_on_the_first(swept):
    run = swept[0]["search"]
    trials = RunFolder(run.path).trials()
    assert {(each.status, each.fold) for each in trials} == {("finished", 3), ("stopped", 1)}
    means = {
        each.id: fmean(fold.best.val_accuracy for fold in each.histories)
        for each in trials
        if each.status == "finished"
    }
    assert run.result.best_trial == max(means, key=means.get)
    assert run.trials[0].val_accuracy == pytest.approx(means[1])
    second_fold = orchestrator.submit(tiny({"data.folds": 3, "data.fold": 2}))
    losses = [each.val_loss for each in trials[0].later_folds[0].epochs]
    assert losses == pytest.approx([each.val_loss for each in second_fold.history], rel=0.02)


def test_the_ensemble_of_folds_is_validated_out_of_fold(swept):
    run = swept[0]["search"]
    (winner,) = RunFolder(run.path).trials([run.result.best_trial])
    right = sum(each.validation.accuracy * each.validation.count for each in winner.histories)
    assert run.result.validation.count == 600
    assert run.result.validation.accuracy == pytest.approx(right / 600, abs=2 / 600)
    assert run.result.parameters == 3 * winner.parameters
    assert orchestrator.set_threshold(run, "3", recall=0.5).result.validation.count == 600


def test_an_ensemble_of_folds_needs_no_search(swept):
    run = swept[0]["folds"]
    trials = RunFolder(run.path).trials()
    assert [each.params for each in trials] == [{"data.fold": 1}, {"data.fold": 2}]
    mean = fmean(each.history.validation.accuracy for each in trials)
    assert run.result.validation.accuracy == pytest.approx(mean, abs=2 / 600)


def test_runs_that_span_folds_are_compared_fold_by_fold(swept):
    twin = orchestrator.submit(tiny({"name": "twin", "data.folds": 3}))
    rows = orchestrator.compare([swept[0]["search"], twin.path]).specs
    assert (rows[1].gap.paired_by, rows[1].gap.pairs) == ("folds", 3)
    assert rows[1].gap.size == pytest.approx(rows[0].validation.mean - rows[1].validation.mean)
    assert "has trained on every image" in swept[0]["folds"].report().read_text()
