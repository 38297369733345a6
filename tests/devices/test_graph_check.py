"""The check of a CUDA graph's first replay, with real values and a stand-in graph on the CPU."""

import gc
import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from helpers import NOISY_LAYERS, tiny, trained, untimed

from orchestrator import submit
from orchestrator.devices.cpu import CpuDevice
from orchestrator.devices.cuda_graph import GraphRunner, is_same_update
from orchestrator.tasks.base import Batch
from orchestrator.training.trainer import Trainer

NOISY = {"model.layers": NOISY_LAYERS, "data.limit": 200, "train.epochs": 3}


def faithful(trainer, step, inputs, first_inputs):
    step(trainer, inputs)


def ignores_new_inputs(trainer, step, inputs, first_inputs):
    step(trainer, first_inputs)


def skips_the_optimizer(trainer, step, inputs, first_inputs):
    with mock.patch.object(trainer.optimizer, "step"):
        step(trainer, inputs)


def updates_twice(trainer, step, inputs, first_inputs):
    step(trainer, inputs)
    trainer.optimizer.step()


def gives_one_nan(trainer, step, inputs, first_inputs):
    step(trainer, inputs)
    trainer.parameters[-1].data[0] = math.nan


@contextmanager
def graphs_that(replay, capture_error=None):
    """Gives the CPU graphs that, like CUDA's, compute nothing until they are replayed."""
    capturing, replays, step = [], mock.Mock(side_effect=replay), Trainer.train_step

    @contextmanager
    def capture(graph, *options):
        capturing.append(graph)
        try:
            yield
        finally:
            capturing.clear()

    def train_step(trainer, inputs):
        if not capturing:
            return step(trainer, inputs)
        assert not gc.isenabled()
        if capture_error:
            raise capture_error
        first_inputs = Batch._make([*map(torch.clone, inputs[:3]), inputs.total])
        capturing[0].replay = lambda: replays(trainer, step, inputs, first_inputs)
        return None

    functions = {
        **dict.fromkeys(["Stream", "current_stream", "CUDAGraph"], lambda *_: mock.Mock()),
        **dict.fromkeys(["get_sync_debug_mode", "set_sync_debug_mode"], lambda *_: None),
        "stream": nullcontext,
        "graph": capture,
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
    }
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
        mock.patch.object(CpuDevice, "step_runner", lambda self: GraphRunner(self)),
        mock.patch.object(Trainer, "train_step", train_step),
    ):
        yield replays


@pytest.fixture(scope="module")
def eager():
    return trained(NOISY)


def assert_same_training(ours, theirs):
    torch.testing.assert_close(ours.step_state(), theirs.step_state(), rtol=0, atol=0)
    assert untimed(ours.history.epochs) == untimed(theirs.history.epochs)


def test_a_faithful_graph_gives_exactly_the_eager_weights_and_dropout_masks(eager):
    with graphs_that(faithful) as replays:
        graphed = trained(NOISY)
    assert graphed.history.uncaptured is None
    # Only the first batch of each size is not replayed.
    sizes = {batch.total for batch in eager.loader(1, 0)}
    assert replays.call_count == eager.global_step - len(sizes)
    assert_same_training(graphed, eager)
    assert gc.isenabled()


@pytest.mark.parametrize(
    "replay", [ignores_new_inputs, skips_the_optimizer, updates_twice, gives_one_nan]
)
def test_a_faulty_graph_is_dropped_and_leaves_no_trace(eager, replay):
    with graphs_that(replay) as replays:
        graphed = trained(NOISY)
    assert replays.call_count == 1
    assert "another update" in graphed.history.uncaptured
    assert_same_training(graphed, eager)


def test_a_failed_capture_leaves_no_trace(eager):
    with graphs_that(faithful, RuntimeError("not permitted\nA long hint")):
        graphed = trained(NOISY)
    assert graphed.history.uncaptured == "not permitted"
    assert_same_training(graphed, eager)


def test_the_result_says_why_no_graph_was_used():
    with graphs_that(skips_the_optimizer):
        notes = submit(tiny(NOISY)).result.notes
    assert any("without a CUDA graph" in each and "first replay" in each for each in notes)


def test_rounding_and_noise_in_a_small_tensor_pass_the_check():
    before, expected = [torch.zeros(1000), torch.zeros(4)], [torch.ones(1000), torch.ones(4)]
    assert is_same_update(before, expected, [expected[0] * 1.01, -expected[1]])
    assert not is_same_update(before, expected, [expected[0] * 1.5, expected[1]])
