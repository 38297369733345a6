"""The CUDA path. These tests need one GPU."""

import pytest
import torch
from helpers import NOISY_LAYERS, make_trainer, tiny, trained
from torch import nn

from orchestrator import RunError, resume, submit
from orchestrator.devices import cuda
from orchestrator.runs.folder import RunFolder
from orchestrator.search.runner import measure_gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SMOOTH = {
    "model.layers.0.conv.activation": "tanh",
    "model.layers.1": "avg_pool",
    "data.augment": ["translate", "rotate", "erase", "mixup", "cutmix"],
    "train.epochs": 4,
}
GPU = {"resources.device": "gpu"}


def assert_same_training(ours, theirs, tolerance=1e-4):
    weights = (trainer.model.state_dict() for trainer in (ours, theirs))
    torch.testing.assert_close(*weights, check_device=False, atol=tolerance, rtol=tolerance)
    losses = ([epoch.train_loss for epoch in each.history.epochs] for each in (ours, theirs))
    assert next(losses) == pytest.approx(next(losses), rel=tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.optimizer": {"name": "sgd", "lr": 0.05, "weight_decay": 0.01}},
        {"train.optimizer.eps": 1e-4, "train.accumulate": 2, "train.clip_norm": 1},
        {"train.optimizer": {"name": "muon", "eps": 1e-4}, "train.weight_averaging": 0.9},
    ],
)
def test_graphed_steps_make_the_updates_of_the_cpu(changes):
    on_gpu = trained({**SMOOTH, **changes}, device="cuda")
    assert on_gpu.step_runner.fallback_reason is None
    assert 32 in on_gpu.step_runner.graphs
    assert_same_training(on_gpu, trained({**SMOOTH, **changes}))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_captured_and_learns(precision):
    changes = {"model.layers": NOISY_LAYERS, "data.limit": 5000}
    trainer = trained(changes, device="cuda", precision=precision)
    assert trainer.step_runner.graphs
    assert trainer.step_runner.fallback_reason is None
    assert trainer.history.validation.accuracy > 0.88


def test_each_replay_draws_a_new_dropout_mask():
    trainer = trained({"model.layers": NOISY_LAYERS}, device="cuda")
    batch = next(trainer.loader(1, 0))
    trainer.optimizer.lr.zero_()
    losses = set()
    for _ in range(3):
        trainer.step_runner(trainer.train_step, batch)
        losses.add(trainer.collect_metrics(batch.total).loss)
    assert batch.total in trainer.step_runner.graphs
    assert len(losses) == 3


def test_a_dead_run_is_diagnosed():
    with pytest.raises(RunError, match="stuck on one answer"):
        trained({"train.optimizer": {"name": "adam", "lr": 10}, "train.epochs": 50}, device="cuda")


def test_fp16_skips_steps_that_overflow_and_recovers():
    trainer = make_trainer({"data.limit": 5000, "train.optimizer": "sgd"}, "cuda", "fp16")
    trainer.loss_scale.fill_(2.0**40)
    trainer.run_epoch()
    assert trainer.loss_scale < 2.0**24
    assert trainer.history.validation.accuracy > 0.6


def test_a_model_that_cannot_be_captured_trains_eagerly_to_the_same_weights():
    class Waits(nn.Module):
        def forward(self, logits):
            return logits if logits.isfinite().all() else logits * 0

    changes = {**SMOOTH, "train.optimizer": "sgd"}
    trainer = make_trainer(changes, device="cuda")
    trainer.model.append(Waits())
    while not trainer.is_done:
        trainer.run_epoch()
    assert trainer.step_runner.fallback_reason
    assert not trainer.step_runner.graphs
    assert_same_training(trainer, trained(changes, device="cuda"))


def test_data_that_does_not_fit_streams_to_the_same_weights(monkeypatch):
    changes = {**SMOOTH, "train.optimizer": "sgd"}
    resident = trained(changes, device="cuda")
    monkeypatch.setattr(cuda, "_RESIDENT_FRACTION", 0)
    streamed = trained(changes, device="cuda")
    assert (
        resident.factory.train_loader.resident.is_cuda,
        streamed.factory.train_loader.resident,
    ) == (True, None)
    assert_same_training(streamed, resident)


def test_a_run_is_saved_scored_and_resumed():
    run = submit(tiny({**GPU, "data.test": True, "data.limit": 5000}))
    longer = resume(run.path, epochs=4).result
    assert longer.history[2].train_loss < run.result.history[0].train_loss
    assert longer.test.accuracy > 0.85


def test_a_search_runs_on_the_gpu():
    tune = {"trials": 4, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 3e-2]}}}
    result = submit(tiny({**GPU, "tune": tune, "data.limit": 5000})).result
    assert {trial.status for trial in result.trials} <= {"finished", "stopped"}
    assert result.validation.accuracy > 0.85


def test_a_gpu_is_measured_and_shared():
    tune = {"trials": 6, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 3e-2]}}}
    folder = RunFolder(submit(tiny({**GPU, "tune": tune})).path)
    utilization, trial_bytes = measure_gpu(folder)
    assert 0 < utilization < 1
    assert 10**8 < trial_bytes < folder.manifest().attempts[0].placement.memory
