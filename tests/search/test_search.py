"""Searches on real Ray Tune."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from helpers import (
    cli,
    ray_processes,
    started,
    stored_validation,
    tiny,
    tiny_file,
    trained,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orchestrator import InputError, RunError, load_run, resume, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder

LR_SPACE = {"train.optimizer.lr": {"loguniform": [1e-5, 3e-2]}}


def ended_trials(run):
    return [trial for trial in RunFolder(Path(run)).trials() if trial.status != "running"]


def slots(run):
    return RunFolder(Path(run)).manifest().attempts[-1].placement.workers


def test_asha_stops_weak_trials_and_the_best_one_becomes_the_model():
    changes = {"tune": {"trials": 14, "space": LR_SPACE}, "train.epochs": 4, "data.test": True}
    done = cli("submit", tiny_file(changes), "--out", "run", "--json")
    assert done.returncode == 0
    result, folder = load_run("run").result, RunFolder(Path("run"))
    assert json.loads(done.stdout) == result.model_dump(mode="json")
    assert result.trials[0].params == {"train.optimizer.lr": 0.01}
    assert len({trial.params["train.optimizer.lr"] for trial in result.trials}) == 14
    assert f"stopping early saved {result.epochs_saved}" in done.stderr
    assert {trial.status for trial in result.trials} == {"finished", "stopped"}
    assert all((trial.epochs == 4) == (trial.status == "finished") for trial in result.trials)
    assert result.validation.accuracy == max(trial.val_accuracy for trial in result.trials)

    model, dataset = Predictor(folder, torch.device("cpu")), load_dataset(folder.spec.data)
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
    assert 1 <= actors <= 2 * slots("run")
    with pytest.raises(InputError, match=r"best\.yaml"):
        resume("run", epochs=9)

    moved = load_run(Path("run").rename("moved"))
    assert moved.evaluate() == result.test
    assert "behind the others" in moved.report().read_text(encoding="utf-8")
    events = EventAccumulator("moved/tensorboard/trial-0001").Reload().Scalars("loss/validation")
    assert [each.step for each in events] == [1, 2, 3, 4]


def test_samples_that_cannot_be_built_or_diverge_fail_alone():
    space = {
        "model.layers.1.max_pool": {"choice": [2, 99]},
        "train.optimizer.lr": {"choice": [0.02, 1e30]},
    }
    sgd = {"name": "sgd", "lr": 0.02}
    run = submit(
        tiny(
            {
                "train.optimizer": sgd,
                "tune": {"searcher": "grid", "scheduler": "none", "space": space},
            }
        )
    )
    trials = {tuple(trial.params.values()): trial for trial in run.result.trials}
    assert run.result.best_trial == trials[2, 0.02].id
    assert "diverged" in trials[2, 1e30].error
    for unbuildable in (trials[99, 0.02], trials[99, 1e30]):
        assert (unbuildable.status, unbuildable.epochs) == ("failed", 0)
        assert "model.layers.1.max_pool: its input is 4x13x13" in unbuildable.error


def test_a_search_fails_with_the_reason_if_every_trial_does():
    tune = {"space": {"model.layers.1.max_pool": {"choice": [98, 99]}}}
    with pytest.raises(RunError, match=r"every trial failed.*diverged"):
        submit(tiny({"train.optimizer": {"name": "sgd", "lr": 1e30}, "tune": tune}))


@pytest.mark.slow
def test_a_killed_search_resumes_without_repeating_or_forgetting_trials_and_takes_more():
    tune = {"trials": 10, "searcher": "random", "space": LR_SPACE}
    changes = {"tune": tune, "data.limit": 6_000, "train.epochs": 3}
    with started("submit", tiny_file(changes), "--out", "run") as process:
        wait_until(lambda: len(ended_trials("run")) >= 3)
        process.kill()
    assert load_run("run").result.status == "interrupted"
    before = ended_trials("run")
    assert len(before) < 10

    assert [trial.id for trial in resume("run").result.trials] == list(range(1, 11))
    assert len(after := ended_trials("run")) == 10
    assert all(trial in after for trial in before)

    with pytest.raises(InputError, match="has 10 already"):
        resume("run", trials=10)
    assert len(resume("run", trials=12).result.trials) == 12
    assert ended_trials("run")[:10] == after


@pytest.mark.slow
def test_a_population_trains_on_warm_actors_and_outlives_a_killed_one():
    tune = {"trials": 4, "scheduler": "pbt", "space": LR_SPACE}
    changes = {"tune": tune, "data.limit": 6_000, "train.epochs": 5}
    with started("submit", tiny_file(changes), "--out", "run") as process:
        wait_until(lambda: any(trial.lineage for trial in RunFolder(Path("run")).trials()))
        assert len(actors := ray_processes(process, "TrialActor")) <= 2 * slots("run")
        wait_until(
            lambda: (busy := ray_processes(process, "TrialActor.train")) and not busy[0].kill()
        )
        out, _ = process.communicate(timeout=300)
    assert actors
    assert (process.returncode, "4 finished" in out) == (0, True)
    folder = RunFolder(Path("run"))
    assert stored_validation(folder).confusion == load_run("run").result.validation.confusion


@pytest.mark.slow
def test_trials_of_several_workers_stop_early_in_turn_and_leave_no_placement_group():
    # The spec's own lr is the best, so ASHA stops all the others.
    tune = {"space": {"train.optimizer.lr": {"grid": [1e-4, 1e-5, 1e-6]}}}
    changes = {"tune": tune, "resources.workers": 2, "train.epochs": 3, "train.precision": "fp32"}
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    assert cli("submit", tiny_file(changes), "--out", "run", env=environment).returncode == 0
    result, folder = load_run("run").result, RunFolder(Path("run"))
    assert slots("run") == 1
    assert [trial.status for trial in result.trials] == ["finished", *["stopped"] * 3]
    alone = trained({"train.epochs": 3}).history.epochs[-1]
    assert result.history[-1].val_loss == pytest.approx(alone.val_loss, rel=1e-3)
    log = (folder.logs / "ray" / "gcs_server.out").read_text()
    made = set(re.findall(r"Successfully created placement group .*, id: (\w+)", log))
    assert made
    assert made <= set(re.findall(r"Placement group of an id, (\w+) is removed", log))


@pytest.mark.slow
def test_weights_that_cannot_be_written_end_the_search_and_fail_no_trial():
    spec = tiny_file({"tune": {"trials": 3, "space": LR_SPACE}})
    with started("submit", spec, "--out", "run") as process:
        wait_until(Path("run/run.json").exists)
        blocked = [RunFolder(Path("run")).trial(number).weights_file for number in (1, 2, 3)]
        for file in blocked:
            file.mkdir(parents=True)
        out, err = process.communicate(timeout=300)
    assert process.returncode == 1
    assert err.startswith("error: cannot write")
    assert "orchestrator resume run" in out
    for file in blocked:
        file.rmdir()
    assert "failed" not in {trial.status for trial in resume("run").result.trials}
