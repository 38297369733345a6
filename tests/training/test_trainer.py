from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NOISY_LAYERS, hooks, make_trainer, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from orchestrator.devices.hardware import fastest_precision, get_device
from orchestrator.runs.records.run import ScheduleSpan
from orchestrator.runs.records.training import Epoch, History
from orchestrator.spec.train import TrainSpec
from orchestrator.tasks.base import Batch
from orchestrator.tasks.multiclass import Multiclass
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.evaluation import score
from orchestrator.training.optimizers import FusedOptimizer
from orchestrator.training.schedules import LRSchedule, lr_factors
from orchestrator.training.trainer import Trainer, is_done

TORCH_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "sgd", "lr": 0.01, "momentum": 0.0},
        {"name": "sgd", "lr": 0.01, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
        {"name": "adam", "lr": 0.003, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.1},
        {"name": "adamw", "lr": 0.003, "eps": 1e-4, "weight_decay": 0.5},
    ],
)
@pytest.mark.parametrize(
    "extras",
    [{}, {"label_smoothing": 0.2, "clip_norm": 0.5, "accumulate": 3}],
    ids=["plain", "all"],
)
def test_an_epoch_makes_the_updates_of_a_plain_pytorch_loop(optimizer, extras):
    train = {"batch_size": 50, "schedule": "constant", "optimizer": optimizer, **extras}
    trainer = make_trainer({"train": train})
    reference = deepcopy(trainer.model)
    weights, biases = ([p for p in reference.parameters() if (p.ndim > 1) == w] for w in (1, 0))
    options = {key: value for key, value in optimizer.items() if key != "name"}
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    stepper = TORCH_OPTIMIZERS[optimizer["name"]](groups, **options)
    loss_sum = correct = 0
    for images, labels, *_ in trainer.loader(1, 0):
        stepper.zero_grad()
        logits = reference(images)
        F.cross_entropy(logits, labels, label_smoothing=extras.get("label_smoothing", 0)).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), extras.get("clip_norm", np.inf))
        stepper.step()
        loss_sum += F.cross_entropy(logits, labels, reduction="sum").item()
        correct += (logits.argmax(1) == labels).sum().item()

    trainer.run_epoch()
    torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict())
    (epoch,) = trainer.history.epochs
    assert (epoch.train_loss, epoch.train_accuracy) == pytest.approx(
        (loss_sum / 540, correct / 540)
    )


def hand_made_trainer(images=200):
    """Return a trainer of a plain module on a plain `DataLoader`, made with no spec or dataset."""
    points = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    batches = DataLoader(TensorDataset(points, (points[:, 0] > 0).long()), batch_size=20)
    model, task, cpu = nn.Linear(2, 2), Multiclass([100, 100]), torch.device("cpu")
    config = TrainSpec.model_validate({"batch_size": 20, "optimizer": {"lr": 0.3}})
    context = DistributedContext(cpu)
    return Trainer(
        model,
        lambda epoch, skip: [Batch(x, y, task.encode(y), len(y)) for x, y in batches][skip:],
        task,
        get_device(cpu),
        optimizer=FusedOptimizer(config.optimizer, model, [], torch.float32),
        lr_schedule=LRSchedule(config, ScheduleSpan(first_epoch=1, last_epoch=3), images),
        evaluate=lambda net: score(nn.Sequential(net, nn.LogSoftmax(1)), batches, task, context),
        config=config,
        context=context,
    )


def test_any_module_and_loader_train_and_the_hooks_come_in_order():
    trainer, calls = hand_made_trainer(), []
    names = ["on_step_end"] * 10 + ["on_metrics", "on_validation_end", "on_epoch_end"]
    callback = hooks(**{name: lambda *_, name=name: calls.append(name) for name in names})
    while not trainer.is_done:
        trainer.run_epoch(callback)
    assert calls == names * 3
    assert trainer.history.validation.accuracy > 0.9


def test_a_loader_that_is_shorter_than_the_schedule_is_refused():
    with pytest.raises(ValueError, match="gave 10 batches, and the schedule has 20"):
        hand_made_trainer(images=400).run_epoch()


def test_scores_are_those_of_the_plain_definitions():
    trainer = trained({"model.layers": NOISY_LAYERS, "data.limit": 100, "data.validation": 0.37})
    ((pixels, labels),) = trainer.factory.validation_loader.in_order(1000)
    images = trainer.scaler(pixels)
    logits, scores = trainer.model.eval()(images), trainer.validate(trainer.model)
    hits = (logits.argmax(1) == labels).double()
    assert scores.count == 37
    assert scores.accuracy == pytest.approx(hits.mean().item())
    assert scores.loss == pytest.approx(F.cross_entropy(logits, labels).item())
    recalls = [hits[labels == label].mean().item() for label in labels.unique()]
    assert scores.balanced_accuracy == pytest.approx(np.mean(recalls))
    assert np.sum(scores.confusion, axis=1).tolist() == labels.bincount().tolist()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_precision_learns(precision):
    trainer = trained({"data.limit": 2000, "train.clip_norm": 5}, precision=precision)
    assert trainer.history.validation.accuracy > 0.8


@pytest.mark.parametrize(
    ("flags", "precision"), [({"avx2": True}, "fp32"), ({"amx_bf16": 1}, "bf16")]
)
def test_a_cpu_uses_bf16_only_if_it_has_it(monkeypatch, flags, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert fastest_precision(torch.device("cpu")) == precision


@pytest.mark.parametrize(
    ("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")]
)
def test_a_gpu_gets_the_precision_of_its_generation(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert fastest_precision(torch.device("cuda")) == precision


@pytest.mark.parametrize(("images", "steps"), [(65, 3), (10, 1)])
def test_awkward_amounts_of_data_train_with_batch_norm(images, steps):
    data = {"data.limit": images + 10, "data.validation": 10 / (images + 10)}
    trainer = trained({**data, "model.layers": NOISY_LAYERS, "train.epochs": 5})
    assert len(trainer.factory.train_loader.split) == images
    assert trainer.model.batch_norm2.num_batches_tracked == 5 * steps
    assert trainer.history.epochs[-1].train_loss < trainer.history.epochs[0].train_loss


def test_the_seed_alone_decides_a_run_and_the_callers_generator_is_untouched():
    noisy = {"model.layers": NOISY_LAYERS, "data.augment": ["rotate"]}
    before = torch.get_rng_state()
    first = trained(noisy)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(123)
    again, other = trained(noisy), trained({**noisy, "seed": 1})
    assert first.history.validation == again.history.validation != other.history.validation
    assert np.array_equal(
        first.factory.validation_loader.split.rows, other.factory.validation_loader.split.rows
    )


@pytest.mark.parametrize("total", [1, 2, 1000])
@pytest.mark.parametrize("name", ["constant", "cosine", "linear", "one_cycle", "step"])
def test_schedules_rise_to_the_peak_lr_and_then_never_rise(name, total):
    schedule = TrainSpec.model_validate({"schedule": {"name": name, "warmup": 0.1}}).schedule
    factors, peak = lr_factors(schedule, np.arange(total), total), total // 10
    assert factors[peak] == pytest.approx(1)
    assert (np.diff(factors[: peak + 1]) > 0).all()
    assert (np.diff(factors[peak:]) <= 0).all()
    assert factors.min() > 0
    if total == 1000:
        assert factors[-1] == pytest.approx({"constant": 1, "step": 0.01}.get(name, 0), abs=2e-3)


def history_of(accuracies, metric="accuracy"):
    history, unused = History(), dict.fromkeys(Epoch.model_fields, 0) | {"val_metrics": {}}
    for number, accuracy in enumerate(accuracies, start=1):
        scores = {"epoch": number, "val_accuracy": accuracy, "val_loss": accuracy}
        history = history.extended(Epoch(**unused | scores), None, metric)
    return history


@pytest.mark.parametrize(("metric", "best"), [("accuracy", 2), ("loss", 1)])
def test_the_best_epoch_follows_the_metric(metric, best):
    assert history_of([0.5, 0.9, 0.6], metric).best_epoch == best


@pytest.mark.parametrize(
    ("accuracies", "first_epoch", "stops"),
    [
        ([0.5, 0.9, 0.6], 1, False),
        ([0.5, 0.9, 0.6, 0.7], 1, True),
        ([0.5, 0.504, 0.508], 1, True),
        ([0.5, 0.508, 0.516], 1, False),
        ([0.5, 0.9, 0.6, 0.7], 3, False),
    ],
)
def test_early_stopping_waits_for_a_real_gain(accuracies, first_epoch, stops):
    train = TrainSpec.model_validate({"early_stopping": {"patience": 2, "min_delta": 0.01}})
    span = ScheduleSpan(first_epoch=first_epoch, last_epoch=10)
    assert is_done(history_of(accuracies), span, train) == stops
