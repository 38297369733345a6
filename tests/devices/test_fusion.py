import pytest
import torch
import torch.nn.functional as F
from helpers import make_trainer, trained, untimed
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orchestrator.devices.hardware import get_device
from orchestrator.models import fusion
from orchestrator.models.build import build_network
from orchestrator.models.plan import plan_model
from orchestrator.spec.model import ModelSpec

CPU = get_device(torch.device("cpu"))
pytestmark = pytest.mark.skipif(not CPU.has_fused_kernels, reason="needs Linux and AVX2")

HEAD = {"dense": "classes"}


def conv(filters=4, **options):
    return {"conv": {"filters": filters, "activation": "relu", **options}}


TWO_BLOCKS = [conv(), "max_pool", conv(padding="same"), "max_pool", {"dropout": 0.2}, HEAD]


def fused(layer):
    from orchestrator.devices.cpu_fusion import ConvPoolReLU

    return ConvPoolReLU(layer)


def fused_layers(network):
    return [each.conv for each in network.children() if hasattr(each, "conv")]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(("side", "dtype"), [(3, torch.float32), (5, torch.bfloat16)])
@given(
    st.tuples(st.integers(0, 5), st.integers(1, 35), st.integers(6, 11), st.integers(6, 11)),
    st.integers(1, 35),
    st.integers(0, 3),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_it_has_pytorchs_function_and_gradients(
    is_first, side, dtype, shape, filters, padding, layout
):
    torch.manual_seed(0)
    # Small whole numbers add up exactly, also in bf16, and their maxima often tie.
    layer = nn.Conv2d(shape[1], filters, side, padding=padding).to(memory_format=layout)
    for each in layer.parameters():
        each.data.random_(-1, 2)
    features = torch.randint(-1, 2, shape).float().contiguous(memory_format=layout)
    inputs = [*layer.parameters(), *([] if is_first else [features.requires_grad_()])]
    expected = F.max_pool2d(layer(features).relu(), 2)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        found = fused(layer)(features.to(dtype))
    assert found.dtype == dtype
    assert torch.equal(found.float(), expected)
    gradient = torch.randint_like(expected, -1, 2)
    gradients = (torch.autograd.grad(each, inputs, gradient) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_it_rounds_to_the_nearest_bf16():
    torch.manual_seed(0)
    layer, images = nn.Conv2d(1, 16, 5), torch.randn(4, 1, 12, 12).bfloat16()
    exact = F.max_pool2d(layer(images.float()).relu(), 2)
    torch.testing.assert_close(fused(layer)(images).float(), exact, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("is_first", [True, False])
def test_weights_that_have_diverged_show_in_the_output(is_first):
    layer = nn.Conv2d(1, 2, 3)
    layer.weight.data[0, 0, 1, 1] = torch.nan
    output = fused(layer)(torch.ones(1, 1, 6, 6, requires_grad=not is_first))
    assert output.isnan().all((0, 2, 3)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (TWO_BLOCKS, ["conv1", "conv2"]),
        (["avg_pool", conv(kernel=5), {"channel_dropout": 0.5}, "max_pool", HEAD], ["conv1"]),
        ([conv(), conv(), "max_pool", HEAD], ["conv2"]),
        ([conv(), {"max_pool": {"size": 2, "padding": "same"}}, HEAD], ["conv1"]),
        (
            [conv(), "max_pool", conv(), {"max_pool": {"size": 2, "padding": "same"}}, HEAD],
            ["conv1"],
        ),
        ([conv(256), conv(256), "max_pool", HEAD], []),
        ([conv(stride=2), "max_pool", HEAD], []),
        ([conv(bias=False), "max_pool", HEAD], []),
        ([conv(batch_norm=True), "max_pool", HEAD], []),
        ([conv(kernel=4, padding="same"), "max_pool", HEAD], []),
        ([conv(activation="leaky_relu"), "max_pool", HEAD], []),
        ([conv(), {"max_pool": 3}, HEAD], []),
        ([conv(), {"max_pool": {"size": 2, "stride": 1}}, HEAD], []),
    ],
)
def test_only_layers_that_the_kernels_compute_are_fused(layers, expected):
    plan = plan_model(ModelSpec(layers=layers), (1, 28, 28), 10)
    network = build_network(plan, CPU.torch_device)
    found = fusion.fuse_layers(network, plan, CPU, images=10**12)
    assert fused_layers(found) == [network.get_submodule(name) for name in expected]
    assert list(found.parameters()) == list(network.parameters())


@pytest.mark.parametrize(
    ("changes", "count"),
    [({}, 0), ({"epochs": 5000}, 2), ({"epochs": 5000, "early_stopping": {"patience": 3}}, 0)],
)
def test_only_a_run_that_will_repay_the_compilation_is_fused(changes, count):
    trainer = make_trainer({"model.layers": TWO_BLOCKS, "train": changes})
    assert len(fused_layers(trainer.parallel_model)) == count


def test_a_fused_run_learns_as_a_plain_one_and_resumes_exactly(monkeypatch):
    changes = {"model.layers": TWO_BLOCKS, "train.optimizer": {"name": "sgd", "lr": 0.01}}
    plain = trained(changes)
    monkeypatch.setattr(fusion, "_LEAST_VALUES_PER_THREAD", 0)
    whole = make_trainer(changes)
    assert len(fused_layers(whole.parallel_model)) == 2
    whole.run_epoch()
    start = whole.checkpoint()
    whole.run_epoch()
    resumed = trained(changes, start=start)
    weights = whole.model.state_dict()
    torch.testing.assert_close(weights, plain.model.state_dict(), rtol=0, atol=1e-3)
    torch.testing.assert_close(resumed.model.state_dict(), weights, rtol=0, atol=0)
    assert untimed(resumed.history.epochs) == untimed(whole.history.epochs)
