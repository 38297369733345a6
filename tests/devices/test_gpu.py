"""The CUDA path on a real GPU. `test_fake_cuda` checks what it can without one."""

from importlib.util import find_spec

import pytest
import torch
from helpers import NOISY_LAYERS, checkpoint_tensors, make_trainer, tiny, trained
from torch import nn

from orchestrator import RunError, resume, submit
from orchestrator.devices import cuda
from orchestrator.devices.base import StepRunner
from orchestrator.devices.hardware import fastest_precision
from orchestrator.runs.folder import RunFolder
from orchestrator.search.runner import measure_gpu
from orchestrator.training import compilation
from orchestrator.training.speed import time_pass

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")

SMOOTH = {
    "model.layers.0.conv.activation": "tanh",
    "model.layers.1": "avg_pool",
    "data.augment": ["translate", "rotate", "erase", "mixup", "cutmix"],
    "train.epochs": 4,
}
GPU = {"resources.device": "gpu"}
SGD = {"train.optimizer": {"name": "sgd", "lr": 0.05}}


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
    if precision == "bf16" and fastest_precision(torch.device("cuda")) != "bf16":
        pytest.skip("needs a GPU with bf16")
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
        trainer.step_runner(trainer.train_step, batch, trainer.step_state)
        losses.add(trainer.collect_metrics(batch.total).loss)
    assert batch.total in trainer.step_runner.graphs
    assert len(losses) == 3


def test_the_first_replay_passes_its_check_and_draws_the_eager_dropout_masks(monkeypatch):
    layers = [{"conv": {"filters": 4, "activation": "tanh"}}, {"dropout": 0.2}, {"dense": 10}]
    changes = {**SGD, "model.layers": layers}
    graphed = trained(changes, device="cuda")
    assert graphed.step_runner.is_checked
    assert graphed.history.uncaptured is None
    monkeypatch.setattr(cuda.CudaDevice, "step_runner", lambda self: StepRunner())
    assert_same_training(graphed, trained(changes, device="cuda"), tolerance=1e-3)


@pytest.mark.parametrize("filters", [1, 4])
def test_a_padded_average_pool_trains_as_on_the_cpu(filters):
    pool = {"avg_pool": {"size": 3, "stride": 2, "padding": "same"}}
    layers = [{"conv": {"filters": filters, "stride": 4, "padding": "same"}}, pool, {"dense": 10}]
    changes = {**SGD, "model.layers": layers}
    assert_same_training(trained(changes, device="cuda"), trained(changes))


def test_a_compiled_backbone_is_captured_and_learns(monkeypatch):
    monkeypatch.setattr(compilation, "_SECONDS_THAT_REPAY", 0)
    model = {"backbone": "resnet18", "pretrained": False, "input_size": 32}
    changes = {"model": model, "data.limit": 5000, "train.epochs": 3, "train.optimizer.lr": 0.002}
    trainer = trained(changes, device="cuda", precision=fastest_precision(torch.device("cuda")))
    assert trainer.forward.compiled
    assert trainer.step_runner.is_checked
    assert trainer.history.uncaptured is None
    assert trainer.history.validation.accuracy > 0.9


def test_a_pass_keeps_the_gpu_busy_for_a_part_of_its_time():
    trainer = make_trainer(device="cuda")
    eager, graphed = time_pass(trainer.factory.plan, trainer.device, 32)
    assert 0 < graphed < eager < 1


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


@needs_ray
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("batch_norm", [False, True])
def test_two_workers_with_nccl_make_the_updates_of_one(batch_norm):
    changes = {**GPU, **SMOOTH, **SGD, "model.layers.0.conv.batch_norm": batch_norm}
    for workers in (1, 2):
        overrides = {"train.precision": "fp32", "resources.workers": workers}
        submit(tiny(changes), overrides=overrides, out=f"on-{workers}")
    tensors = checkpoint_tensors("on-2"), checkpoint_tensors("on-1")
    torch.testing.assert_close(*tensors, atol=1e-3, rtol=1e-3)


@needs_ray
def test_a_search_runs_on_the_gpu():
    tune = {"trials": 4, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 3e-2]}}}
    result = submit(tiny({**GPU, "tune": tune, "data.limit": 5000})).result
    assert {trial.status for trial in result.trials} <= {"finished", "stopped"}
    assert result.validation.accuracy > 0.85


@needs_ray
def test_a_gpu_is_measured_and_shared():
    tune = {"trials": 6, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 3e-2]}}}
    folder = RunFolder(submit(tiny({**GPU, "tune": tune})).path)
    utilization, trial_bytes = measure_gpu(folder)
    assert 0 < utilization < 1
    assert 10**8 < trial_bytes < folder.manifest().attempts[0].placement.memory
