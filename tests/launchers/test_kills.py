"""A run outlives `kill -9` at any moment."""

import random
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    NOISY_LAYERS,
    checkpoint_tensors,
    hooks,
    make_trainer,
    ray_processes,
    saved_epochs,
    started,
    tiny,
    tiny_file,
    trained,
    untimed,
    wait_until,
)

from orchestrator import load_run, resume, submit
from orchestrator.training.checkpoints import Checkpoint

# Epochs are short beside the saves, so that most kills hit one.
WIDE = {"model.layers": [{"dense": {"units": 256, "activation": "relu"}}, {"dense": "classes"}]}
STEADY = {**WIDE, "data.limit": 150, "train.precision": "fp32", "train.optimizer.lr": 1e-4}


def test_a_long_epoch_goes_on_from_its_middle_as_if_unbroken():
    changes = {"model.layers": NOISY_LAYERS, "train.batch_size": 4, "train.weight_averaging": 0.9}
    whole, saves = make_trainer({**changes, "data.augment": ["rotate"]}), []

    def save_inside_epoch(trainer, _):
        if trainer.position.steps < trainer.lr_schedule.steps_per_epoch:
            saves.append(trainer.checkpoint())

    while not whole.is_done:
        whole.run_epoch(hooks(on_metrics=save_inside_epoch))
    assert [each.position.steps for each in saves] == [100, 100]
    for save in saves:
        save.save(Path("checkpoint"))
        resumed = trained(
            {**changes, "data.augment": ["rotate"]}, start=Checkpoint.load(Path("checkpoint"))
        )
        assert untimed(resumed.history.epochs) == untimed(whole.history.epochs)
        torch.testing.assert_close(resumed.best_weights, whole.best_weights, rtol=0, atol=0)


def survives(kills, workers):
    """Kills the driver, or else a worker, after some progress and a random wait."""
    chance, changes = random.Random(0), {**STEADY, "train.schedule": "constant"}
    spec = tiny_file({**changes, "train.epochs": 10**6, "resources.workers": workers})
    kills, arguments = list(kills), ("submit", spec, "--out", "run")
    while kills:
        with started(*arguments) as process:
            victim = None
            while kills and victim != "driver":
                goal = saved_epochs("run") + 2
                wait_until(lambda goal=goal: saved_epochs("run") >= goal)
                time.sleep(chance.uniform(0, 0.1))
                if chance.random() < 0.5:
                    wait_until(lambda: any(Path("run").glob(".tmp*")))
                if (victim := kills.pop(0)) == "driver":
                    process.kill()
                    continue
                chance.choice(actors := ray_processes(process, "RayTrainWorker")).kill()
                psutil.wait_procs(actors, timeout=60)
        wait_until(lambda: load_run("run").result.status == "interrupted")
        arguments = "resume", "run"
    done = len(Checkpoint.load(Path("run/checkpoint.safetensors")).history.epochs)
    run = resume("run", epochs=done + 2, overrides={"resources.workers": 1})
    assert [each.epoch for each in run.history] == list(range(1, done + 3))
    submit(tiny({**changes, "train.epochs": done + 2}), out="unbroken")
    unbroken = load_run("unbroken").history
    assert [each.val_loss for each in run.history] == pytest.approx(
        [each.val_loss for each in unbroken], rel=0.01
    )
    return run


@pytest.mark.slow
def test_a_run_outlives_fifteen_kills_of_its_process():
    survives(["driver"] * 15, workers=1)
    torch.testing.assert_close(
        checkpoint_tensors("run"), checkpoint_tensors("unbroken"), rtol=0, atol=0
    )


@pytest.mark.slow
def test_several_workers_outlive_five_kills_of_workers_and_the_driver():
    run = survives([*["worker"] * 4, "driver"], workers=2)
    assert "A worker was lost 4 times" in run.result.notes[-1]
