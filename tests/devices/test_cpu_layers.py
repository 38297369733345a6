import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orchestrator.devices.cpu_layers import AvgPool, BitDropout, LayoutKeepingFlatten, MaxPool
from orchestrator.models.layers import GlobalPool2d

PAIRS = [
    (MaxPool(2, 2), nn.MaxPool2d(2)),
    (MaxPool(2, 2, ceil_mode=True), nn.MaxPool2d(2, ceil_mode=True)),
    (MaxPool(2, 1), nn.MaxPool2d(2, 1)),
    (AvgPool(2, 2), nn.AvgPool2d(2)),
    (AvgPool(2, 2, ceil_mode=True), nn.AvgPool2d(2, ceil_mode=True)),
    (LayoutKeepingFlatten(), nn.Flatten()),
    (GlobalPool2d("avg"), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())),
    (GlobalPool2d("max"), nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())),
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=str)
@given(
    st.tuples(st.integers(0, 3), st.integers(1, 40), st.integers(2, 9), st.integers(2, 9)),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_a_layer_has_the_function_and_gradient_of_pytorchs(ours, theirs, shape, dtype, layout):
    generator = torch.Generator().manual_seed(0)
    # Few values, so that maxima tie.
    features = torch.randint(-3, 4, shape, generator=generator).to(dtype, memory_format=layout)
    torch.testing.assert_close(ours(features), expected := theirs(features))
    gradient = torch.randn(expected.shape, generator=generator).to(dtype)
    outputs = [layer(features.requires_grad_()) for layer in (ours, theirs)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each, features, gradient) for each in outputs))


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.9])
def test_dropout_drops_its_share_of_values_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    ones = torch.ones(101, 33, 7, 9).to(memory_format=torch.channels_last).requires_grad_()
    first, second = (BitDropout(rate)(ones) for _ in range(2))
    is_dropped = first == 0
    assert is_dropped.float().mean().item() == pytest.approx(rate, abs=0.005)
    assert first.mean().item() == pytest.approx(1, abs=0.02)
    for other in (second == 0, *(is_dropped.roll(1, axis) for axis in range(4))):
        assert (is_dropped & other).float().mean().item() == pytest.approx(rate**2, abs=0.005)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    assert torch.equal(BitDropout(rate).eval()(ones), ones)
