"""Several workers on real Ray Train, against one worker in this process."""

import re
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    NOISY_LAYERS,
    checkpoint_tensors,
    ray_processes,
    saved_epochs,
    started,
    tiny,
    tiny_file,
    wait_until,
)
from psutil import STATUS_ZOMBIE, NoSuchProcess, Process

from orchestrator import RunError, load_run, resume, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.inference.predictor import Predictor
from orchestrator.launchers.ray.compat import can_fork_workers
from orchestrator.runs.folder import RunFolder
from orchestrator.training.checkpoints import Checkpoint

EXACT = {
    "train.precision": "fp32",
    "train.optimizer": {"name": "sgd", "lr": 0.02},
    "train.clip_norm": 2,
    "data.test": True,
    "data.augment": ["translate"],
}


def is_alive(process):
    try:
        return process.status() != STATUS_ZOMBIE
    except NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("workers", "changes", "held_out"),
    [
        (2, {"data.limit": 1010, "train.batch_size": 33, "train.accumulate": 2}, 101),
        (3, {"data.limit": 1010}, 101),
        (3, {"data.limit": 4, "data.validation": 0.5}, 2),
    ],
)
@pytest.mark.slow
def test_several_workers_make_the_same_updates_and_scores_as_one(workers, changes, held_out):
    alone = submit(tiny({**EXACT, **changes}), out="alone").result
    several = submit(tiny({**EXACT, **changes, "resources.workers": workers}), out="several").result
    assert (
        RunFolder(load_run("several").path).manifest().attempts[0].placement.runner == "ray_train"
    )
    torch.testing.assert_close(checkpoint_tensors("several"), checkpoint_tensors("alone"))
    assert load_run(Path("several").rename("moved")).evaluate() == several.test
    assert several.validation.count == held_out
    # The controller, its barrier and the workers: no idle or unused actor is started.
    assert len(list(Path("moved/logs/ray").glob("python-core-worker-*"))) == 2 + workers
    logs = Path("moved/logs/ray").glob("ray-train-app-worker-*")
    reported = [
        re.findall(r"Reporting training result.*?'epoch': (\d+)", log.read_text()) for log in logs
    ]
    assert reported == [["1", "2"]] * workers
    assert several.validation.confusion == alone.validation.confusion
    for ours, theirs in zip(several.history, alone.history, strict=True):
        assert ours.train_accuracy == theirs.train_accuracy
        assert ours.train_loss == pytest.approx(theirs.train_loss, rel=1e-5)
        assert ours.val_loss == pytest.approx(theirs.val_loss, rel=1e-5)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_a_stopped_run_leaves_no_process_and_resumes(number, status):
    changes = {"resources.workers": 2, "model.layers": NOISY_LAYERS, "train.epochs": 100_000}
    with started("submit", tiny_file(changes), "--out", "run") as process:
        wait_until(lambda: saved_epochs("run") >= 1)
        children = Process(process.pid).children(recursive=True)
        workers = ray_processes(process, "RayTrainWorker")
        are_forked = [worker.parent().name() != "raylet" for worker in workers]
        assert are_forked == [can_fork_workers()] * 2
        process.send_signal(number)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (status, "")
    wait_until(lambda: not any(map(is_alive, children)), seconds=15)
    assert load_run("run").result.status == "interrupted"
    if number == signal.SIGKILL:
        total = len(Checkpoint.load(Path("run/checkpoint.safetensors")).history.epochs) + 2
        run = resume("run", epochs=total)
        assert [epoch.epoch for epoch in run.result.history] == list(range(1, total + 1))
        # Each worker had its own batch-norm statistics, yet the score is the stored model's.
        folder = RunFolder(run.path)
        split = load_dataset(folder.spec.data).validation
        scores = Predictor(folder, torch.device("cpu")).evaluate(split)
        assert scores.confusion == run.result.validation.confusion
        assert scores.loss == pytest.approx(run.result.validation.loss, rel=1e-5)


def test_a_workers_failure_is_told_in_its_own_words():
    diverges = {"train.optimizer": {"name": "sgd", "lr": 1e30}, "resources.workers": 2}
    with pytest.raises(RunError, match=r"^training diverged"):
        submit(tiny(diverges))
