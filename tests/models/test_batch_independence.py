"""A prediction never depends on chance or on its batch, so a module that breaks this is refused."""

from pathlib import Path

import pytest
from helpers import digits, tiny

from orchestrator import InputError, RunError, check, load_run, resume, submit

MODULE = """
import random

import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.out = nn.Conv2d(1, 8, 3), nn.Linear(8, classes)
        self.layer = {layer}
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        x = F.adaptive_avg_pool2d(self.conv(x).relu(), 1)
        x = {first}
        return {last}
"""
RANDOM = "random in eval mode.*training=self.training"
MIXED = "depends on the other images in the batch.*"
LAYER = "self.layer(x.flatten(1))"


def module(first="x.flatten(1)", layer=None, last="self.out(x)", file="net.py"):
    Path(file).write_text(MODULE.format(first=first, layer=layer, last=last))
    return tiny({"model": {"module": f"{file}:Net"}, "data.limit": 100})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"first": "F.dropout(x.flatten(1), 0.5)"}, RANDOM),
        ({"first": "F.dropout(x.flatten(1), 0.01)"}, RANDOM),
        ({"first": "(x + 0.01 * torch.randn_like(x)).flatten(1)"}, RANDOM),
        ({"first": "x.flatten(1) * (random.random() > 0.1)"}, RANDOM),
        ({"first": "x.squeeze()"}, r"batch of one \(it gives shape \(10,\).*squeeze"),
        (
            {"first": "x.squeeze()", "last": "self.out(x).log_softmax(dim=1)"},
            r"batch of one \(net.py:18: IndexError.*squeeze",
        ),
        ({"first": "x.view(2, -1)"}, "fails on a batch of 4"),
        ({"first": "(x - x.mean(0)).flatten(1)"}, MIXED + "a mean"),
        ({"first": "(x / x.max().detach()).flatten(1)"}, MIXED + "maximum"),
        ({"last": "self.out(x).log_softmax(dim=0)"}, MIXED + "softmax over the batch"),
        ({"first": LAYER, "layer": "nn.Softmax(dim=0)"}, MIXED + r"layer \(Softmax\)"),
        (
            {"first": LAYER, "layer": "nn.BatchNorm1d(8, track_running_stats=False)"},
            r"layer \(BatchNorm1d\), a batch norm without running statistics",
        ),
        (
            {"first": "F.batch_norm(x.flatten(1), None, None, training=True)"},
            "batch norm with training=True",
        ),
        (
            {"first": "self.layer(x.view(-1, 1, 8))[0][:, 0]", "layer": "nn.GRU(8, 8)"},
            MIXED + "batch_first=True",
        ),
        (
            {"last": "self.out(x) if self.training else self.out(x).softmax(1)"},
            "ends with a softmax",
        ),
    ],
)
def test_a_module_with_unreliable_answers_is_refused_before_training(parts, message):
    with pytest.raises(InputError, match=f"model.module: .*{message}"):
        submit(module(**parts), out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "parts",
    [
        {"first": "F.dropout(x.flatten(1), 0.5, self.training)"},
        {"first": "(x + torch.randn_like(x) * self.training).flatten(1)"},
        {"first": "x.squeeze(3).squeeze(2)"},
        {"first": "(x - x.max()).flatten(1).softmax(dim=1)"},
        {"first": LAYER, "layer": "nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.RReLU())"},
        {
            "first": "self.layer(x.view(1, -1, 8).repeat(3, 1, 1)).mean(0)",
            "layer": "nn.TransformerEncoderLayer(8, 2)",
        },
    ],
)
def test_a_sound_module_is_accepted(parts):
    assert check(module(**parts)).parameters


def test_rounding_in_a_deep_network_is_not_taken_for_a_dependence():
    Path("net.py").write_text(
        "import timm\n"
        "def deep(classes): return timm.create_model('resnet50', in_chans=1, num_classes=classes)"
    )
    assert check(tiny({"model": {"module": "net.py:deep"}})).parameters


def test_a_run_that_was_stored_with_such_a_module_still_predicts_and_resumes():
    images = digits(10)[0]
    expected = submit(module(), out="run").predict(images[:1])[0]
    # An earlier release would have trained and stored this.
    module("x.squeeze()", file="run/code/net.py")
    assert load_run("run", trust_code=True).predict(images[:1])[0] == expected
    assert len(resume("run", epochs=3).history) == 3
    with pytest.raises(RunError, match="fails on a batch of one"):
        submit("run/spec.yaml")
