import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orchestrator.devices.cpu_convolution import Conv2d, adopt_layers, winograd


@pytest.fixture(scope="module", autouse=True)
def winograd_on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.devices.cpu_convolution._WINOGRAD_PAYS", True)
        yield


def assert_same_function_and_gradients(function, layer, features):
    inputs = [features.requires_grad_(), *layer.parameters()]
    ours, theirs = function(features), nn.Conv2d.forward(layer, features)
    gradient = torch.randn_like(theirs)
    results = [[each, *torch.autograd.grad(each, inputs, gradient)] for each in (ours, theirs)]
    for found, expected in zip(*results, strict=True):
        tolerance = 3e-5 * max(expected.abs().max().item(), 1)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def operations(layer, features):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(features)
    return {event.name for event in profile.events()}


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 13), st.integers(1, 13)),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_winograd_is_a_convolution_at_any_size(shape, filters, bias, layout):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[1], filters, 3, padding=1, bias=bias).to(memory_format=layout)
    features = torch.randn(shape).to(memory_format=layout)
    assert_same_function_and_gradients(
        lambda x: winograd(x, layer.weight, layer.bias), layer, features
    )


@pytest.mark.parametrize("side", [1, 7])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"bias": False},
        {"stride": 2},
        {"groups": 2},
        {"dilation": 2, "padding": 2},
        {"padding": 2},
        {"padding": "same"},
        {"padding_mode": "replicate"},
        {"kernel_size": (3, 1)},
    ],
    ids=str,
)
def test_an_adopted_convolution_has_the_function_and_gradients_that_it_had(side, change):
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 130, **{"kernel_size": 3, "padding": 1, **change})
    adopt_layers(layer)
    features = torch.randn(6, 128, side, side)
    assert_same_function_and_gradients(layer, layer, features)
    assert ("aten::convolution" not in operations(layer, features)) == (set(change) <= {"bias"})


def test_scoring_and_16_bit_training_use_the_standard_convolution():
    layer, features = Conv2d(128, 128, 3, padding=1), torch.randn(6, 128, 7, 7)
    with torch.autocast("cpu"):
        assert "aten::convolution" in operations(layer, features)
    assert "aten::convolution" in operations(layer.eval(), features)
