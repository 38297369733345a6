"""What the trainer needs of every optimizer. A new one is tested without a change here."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from orchestrator.spec.base import by_tag
from orchestrator.spec.train import Optimizer
from orchestrator.training.optimizers import FusedOptimizer

pytestmark = pytest.mark.parametrize("name", by_tag(Optimizer, "name"))


def start(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    spec = by_tag(Optimizer, "name")[name](name=name)
    optimizer = FusedOptimizer(spec, model, ["2"], torch.float32)
    optimizer.lr.fill_(0.01)
    return model, optimizer


def step(model, optimizer, scale=None, found_inf=None):
    model.zero_grad()
    loss = (model(torch.eye(4)) - 1).square().mean()
    (loss * (scale or 1)).backward()
    optimizer.step(*(None if each is None else torch.tensor(each) for each in (scale, found_inf)))
    return loss.item()


def test_it_lowers_the_loss_and_its_state_carries_it_on_exactly(name):
    (model, optimizer), (twin, resumed) = start(name), start(name)
    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    twin.load_state_dict(model.state_dict())
    for key, tensor in optimizer.state.items():
        resumed.state[key].copy_(tensor)
    step(model, optimizer), step(twin, resumed)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_it_unscales_the_gradients_and_skips_an_overflow(name):
    (model, optimizer), (twin, scaled) = start(name), start(name)
    for scale in (4.0, 1024.0):
        step(model, optimizer), step(twin, scaled, scale, found_inf=0.0)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    before = deepcopy((twin.state_dict(), scaled.state))
    step(twin, scaled, float("inf"), found_inf=1.0)
    torch.testing.assert_close((twin.state_dict(), scaled.state), before, rtol=0, atol=0)
