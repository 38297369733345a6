"""Searches on real Ray Tune."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import cli, started, tiny, tiny_file, wait_until

from orchestrator import InputError, RunError, load_run, resume, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.execution.ledger import Ledger
from orchestrator.execution.search import make_scheduler
from orchestrator.inference.stored import StoredModel
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.space import draw_samples

RATES = {"train.optimizer.lr": {"loguniform": [1e-5, 3e-2]}}


def ended_trials(run):
    return [trial for trial in RunFolder(Path(run)).trials() if trial.status != "running"]


def test_asha_stops_weak_trials_and_the_best_one_becomes_the_model():
    changes = {"tune": {"trials": 10, "space": RATES}, "train.epochs": 4, "data.test": True}
    done = cli("submit", tiny_file(changes), "--out", "run", "--json")
    assert done.returncode == 0
    result, folder = load_run("run").result, RunFolder(Path("run"))
    assert json.loads(done.stdout) == result.model_dump(mode="json")
    assert [trial.params for trial in result.trials] == list(draw_samples(folder.spec))
    assert {trial.status for trial in result.trials} == {"finished", "stopped"}
    assert all((trial.epochs == 4) == (trial.status == "finished") for trial in result.trials)
    assert result.validation.accuracy == max(trial.val_accuracy for trial in result.trials)

    model, dataset = StoredModel(folder, torch.device("cpu")), load_dataset(folder.spec.data)
    assert model.evaluate(dataset.validation).confusion == result.validation.confusion
    assert model.evaluate(dataset.test) == result.test
    weights = list(folder.path.glob("trials/*/*.safetensors"))
    assert weights == [folder.trial(result.best_trial).weights_file]
    assert submit(folder.best_spec_file).result.validation.accuracy > 0.7

    # Ray's words go to the folder, and few actors served all the trials.
    assert "INFO" not in done.stderr
    assert "Started a local Ray" in (folder.logs / "job.log").read_text()
    logs = folder.logs.glob("ray/worker-*.out")
    actors = sum("TrialActor" in log.read_text() for log in logs)
    assert 1 <= actors <= folder.manifest().attempts[0].placement.workers
    with pytest.raises(InputError, match=r"best\.yaml"):
        resume("run", epochs=9)


def test_samples_that_cannot_be_built_or_diverge_fail_alone():
    space = {
        "model.layers.1.max_pool": {"choice": [2, 99]},
        "train.optimizer.lr": {"choice": [0.02, 1e30]},
    }
    run = submit(tiny({"train.optimizer": "sgd", "tune": {"trials": 4, "space": space}}))
    trials = {tuple(trial.params.values()): trial for trial in run.result.trials}
    assert run.result.best_trial == trials[2, 0.02].id
    assert "diverged" in trials[2, 1e30].error
    for unbuildable in (trials[99, 0.02], trials[99, 1e30]):
        assert (unbuildable.status, unbuildable.epochs) == ("failed", 0)
        assert "model.layers.1.max_pool: its input is 4x13x13" in unbuildable.error


def test_a_search_fails_with_the_reason_if_every_trial_does():
    space = {"model.layers.1.max_pool": {"choice": [98, 99]}}
    with pytest.raises(RunError, match=r"every trial failed.*too small"):
        submit(tiny({"tune": {"trials": 2, "space": space}}))


def test_a_killed_search_resumes_without_repeating_or_forgetting_trials():
    changes = {"tune": {"trials": 10, "space": RATES}, "data.limit": 12_000, "train.epochs": 3}
    with started("submit", tiny_file(changes), "--out", "run") as process:
        wait_until(lambda: len(ended_trials("run")) >= 3)
        process.kill()
    assert load_run("run").result.status == "interrupted"
    before = ended_trials("run")
    assert len(before) < 10

    folder, newcomer = RunFolder(Path("run")), SimpleNamespace(trial_id="new")
    scheduler = make_scheduler(Ledger(folder))
    scheduler.on_trial_add(None, newcomer)
    assert (
        scheduler.on_trial_result(None, newcomer, {"training_iteration": 1, "merit": 0}) == "STOP"
    )

    assert [trial.id for trial in resume("run").result.trials] == list(range(1, 11))
    assert len(after := ended_trials("run")) == 10
    assert all(trial in after for trial in before)


def test_weights_that_cannot_be_written_end_the_search_and_fail_no_trial():
    spec = tiny_file({"tune": {"trials": 3, "space": RATES}})
    with started("submit", spec, "--out", "run") as process:
        wait_until(Path("run/run.json").exists)
        blocked = [RunFolder(Path("run")).trial(number).weights_file for number in (1, 2, 3)]
        for file in blocked:
            file.mkdir(parents=True)
        out, err = process.communicate(timeout=120)
    assert process.returncode == 1
    assert err.startswith("error: cannot write")
    assert "orchestrator resume run" in out
    for file in blocked:
        file.rmdir()
    assert "failed" not in {trial.status for trial in resume("run").result.trials}
