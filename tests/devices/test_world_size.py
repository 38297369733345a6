"""How many GPUs `workers: auto` takes, and what DDP is told about the model."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import NOISY_LAYERS, tiny
from torch import nn

from orchestrator.devices.cpu import CpuDevice
from orchestrator.launchers.placement import Machine
from orchestrator.launchers.world_size import fastest_world_size
from orchestrator.models.parameters import has_unused_parameters
from orchestrator.models.plan import plan_model
from orchestrator.spec.loading import load_spec
from orchestrator.training import speed
from orchestrator.training.speed import PassTime, time_pass

SERVER = Machine("cuda", "A GPU", "bf16", cores=32, gpus=8, memory=80 * 10**9)
CPU = CpuDevice(torch.device("cpu"))
WIDE = {"model.layers": [{"dense": 100_000}, {"dense": "classes"}]}


def planned(changes=None):
    spec, _ = load_spec(tiny({"train.epochs": 10, "train.batch_size": 128, **(changes or {})}))
    return spec, plan_model(spec.model, (1, 28, 28), 10)


def busy(images):
    return PassTime(images / 1000, images / 1000)


def launch_bound(images):
    return PassTime(eager=0.02, graphed=images / 10_000)


def saturating(images):
    return busy(max(images, 36))


def too_large_for_one(images):
    return PassTime(math.inf, math.inf) if images > 64 else launch_bound(images)


@pytest.mark.parametrize(
    ("changes", "machine", "timed", "link", "workers"),
    [
        ({}, SERVER, busy, 1e11, 8),
        ({}, replace(SERVER, gpus=6), busy, 1e11, 6),
        ({}, SERVER, launch_bound, 1e11, 1),
        ({}, SERVER, saturating, 1e11, 4),
        ({}, SERVER, too_large_for_one, 1e11, 2),
        ({}, SERVER, lambda images: PassTime(math.inf, math.inf), 1e11, 1),
        ({"train.steps": 200}, SERVER, busy, 1e11, 1),
        ({"train.time": 20}, SERVER, busy, 1e11, 1),
        ({"model.layers": NOISY_LAYERS}, SERVER, busy, 1e11, 4),
        (WIDE, SERVER, busy, 1e11, 8),
        (WIDE, SERVER, busy, 1e9, 1),
        (WIDE, replace(SERVER, gpus=2, nodes=4), busy, 1e11, 2),
    ],
)
def test_gpus_are_added_only_while_they_pay(changes, machine, timed, link, workers):
    assert fastest_world_size(*planned(changes), 128_000, machine, timed, lambda: link) == workers


def test_a_pass_is_timed_without_drawing_from_the_callers_generator():
    before = torch.get_rng_state()
    eager, graphed = time_pass(planned({"model.layers": NOISY_LAYERS})[1], CPU, 1)
    assert 0 < graphed == eager < math.inf
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("stage", ["build_network", "_train_on_blanks"])
def test_a_pass_that_does_not_fit_takes_for_ever(monkeypatch, stage):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(speed, stage, run_out)
    assert time_pass(planned()[1], CPU, 8) == (math.inf, math.inf)


def test_only_trainable_weights_without_a_gradient_count_as_unused():
    network, image = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.ones(1, 4)
    assert not has_unused_parameters(network, image)
    network.spare = nn.Parameter(torch.zeros(1))
    assert has_unused_parameters(network, image)
    network.spare.requires_grad_(False)
    assert not has_unused_parameters(network, image)
    assert network[1].num_batches_tracked == 0
    assert all(each.grad is None for each in network.parameters())
