"""A backbone is compiled only if its run is long, and only if its gradient stays the same."""

import time
from types import SimpleNamespace

import pytest
import torch
from helpers import make_trainer, trained
from torch import nn

from orchestrator.devices.cpu import CpuDevice
from orchestrator.training import compilation
from orchestrator.training.checkpoints import EpochPosition
from orchestrator.training.compilation import CompilableNetwork, CompileLongRuns
from orchestrator.training.time_limit import TimeLimit

CPU, COMPILE = CpuDevice(torch.device("cpu")), torch.compile
ARGS = {"embed_dim": 16, "depth": 1, "num_heads": 2, "img_size": 28, "patch_size": 14}
BACKBONE = {
    "model": {"backbone": "timm/test_vit", "pretrained": False, "input_size": 28},
    "model.args": {**ARGS, "drop_rate": 0.2},
    "data.limit": 200,
    "train": {"epochs": 3, "batch_size": 16, "diagnose": False},
}


@pytest.fixture
def compile_with(monkeypatch):
    monkeypatch.setattr(CpuDevice, "compiles_backbones", True)
    return lambda change: monkeypatch.setattr(torch, "compile", lambda net, **_: change(net))


def test_a_long_run_goes_on_compiled_to_the_same_weights(compile_with, monkeypatch):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    compile_with(lambda network: COMPILE(network, backend=backend, dynamic=False))
    short = trained(BACKBONE)
    assert not graphs
    monkeypatch.setattr(compilation, "_SECONDS_THAT_REPAY", 0)
    long = trained(BACKBONE)
    # Epoch 1 warms up and epoch 2 is timed. After the check, the full batches of epoch 3 use it.
    full_batches = sum(batch.total == 16 for batch in long.loader(3, 0))
    assert (len(graphs), len(calls)) == (1, 1 + full_batches)
    torch.testing.assert_close(long.model.state_dict(), short.model.state_dict())


@pytest.mark.parametrize(("step_seconds", "is_compiled"), [(0.6, False), (0.7, True)])
def test_the_decision_leaves_out_the_first_steps(compile_with, step_seconds, is_compiled):
    compiled = []
    compile_with(lambda network: compiled.append(network) or network)
    trainer = make_trainer(BACKBONE).trainer
    callback, trainer.lr_schedule.total = trainer.callbacks[-1], 1000
    callback.on_epoch_start(trainer)
    for steps in (2, 6, 20, 40):
        trainer.position = EpochPosition(steps=steps, seconds=100 + steps * step_seconds)
        callback.on_metrics(trainer, None)
        assert len(compiled) == (is_compiled and steps >= 20)


def test_compiling_does_not_count_as_slow_steps_under_a_time_limit(compile_with, monkeypatch):
    ends = []
    compile_with(lambda network: ends.append(time.perf_counter()) or network)
    monkeypatch.setattr(compilation, "_SECONDS_THAT_REPAY", 0)
    trainer = make_trainer(BACKBONE).trainer
    time_limit = TimeLimit(SimpleNamespace(time=0), trainer.context)
    trainer.callbacks = [CompileLongRuns(trainer.forward, time_limit)]
    trainer.run_epoch()
    trainer.run_epoch()
    assert time_limit.time > ends[0]


def fails(network):
    def run(images):
        network(images)
        raise ImportError("no Triton")

    return run


def with_gradient_times(factor):
    def run(network, images):
        (outputs := network(images)).register_hook(lambda gradient: gradient * factor)
        return outputs

    return lambda network: lambda images: run(network, images)


@pytest.mark.parametrize(
    ("compiler", "is_adopted"),
    [
        (with_gradient_times(1.05), True),
        *((with_gradient_times(each), False) for each in (0, -1, 2, torch.nan)),
        (fails, False),
    ],
)
def test_only_the_eager_gradient_is_adopted_and_nothing_else_changes(
    compile_with, compiler, is_adopted
):
    compile_with(compiler)
    layers = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 3))
    network, images = CompilableNetwork(layers), torch.randn(16, 8)
    before = [each.clone() for each in (*layers.state_dict().values(), torch.get_rng_state())]
    network.try_compiling(images, CPU)
    assert list(network.compiled) == [images.shape] * is_adopted
    after = [*layers.state_dict().values(), torch.get_rng_state()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(each.grad is None for each in layers.parameters())
