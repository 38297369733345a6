"""A backbone's new head, and the parameters that weight decay and Muon reach."""

import math
from pathlib import Path

import pytest
import torch
from helpers import make_trainer

from orchestrator import InputError

FEW = {"data.limit": 40, "train.batch_size": 18}
TRANSFORMER = """
import torch
from torch import nn

class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.free = nn.Linear(10, 10), nn.Linear(10, 12)

    def no_weight_decay(self):
        return {"kept"}

    def forward(self, x):
        return self.free(self.kept(x))

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.out = nn.Linear(12, classes)
        self.patches = nn.Conv2d(1, classes, 7, 7)
        self.gain = nn.Parameter(torch.ones(classes, 1, 1))
        self.table = nn.Parameter(torch.randn(16, 12))
        self.summary = nn.Parameter(torch.randn(1, 2, 12))
        self.rows = nn.Embedding(16, 12)
        self.norm = nn.LayerNorm((18, 12))
        self.mixer = Mixer()
        self.attention = nn.MultiheadAttention(12, 2, batch_first=True)
        self.w1 = nn.Parameter(torch.eye(12))

    def forward(self, x):
        x = self.mixer((self.patches(x) * self.gain).flatten(2).mT)
        x = (x + self.table + self.rows.weight) @ self.w1
        x = self.norm(torch.cat([self.summary.expand(len(x), -1, -1), x], dim=1))
        return self.out(self.attention(x, x, x)[0].mean(dim=1))
"""


def scratch(name, size, **args):
    return {"backbone": name, "pretrained": False, "input_size": size, "args": args}


def decayed(model, optimizer):
    """The parameters that shrink in a step whose gradients are all zero."""
    trainer = make_trainer(
        {**FEW, "model": model, "train.optimizer": {"name": optimizer, "weight_decay": 0.1}}
    )
    parameters = {name.partition(".")[2]: each for name, each in trainer.model.named_parameters()}
    for each in parameters.values():
        each.data.fill_(1)
        each.grad = torch.zeros_like(each)
    trainer.optimizer.lr.fill_(0.1)
    trainer.optimizer.step(None, None)
    return {name for name, each in parameters.items() if each.max() < 1}


def under_muon(model):
    trainer = make_trainer({**FEW, "model": model, "train.optimizer": "muon"})
    trainer.run_epoch()
    names = (key for key in trainer.checkpoint().optimizer if key.endswith(".velocity"))
    return {name.partition(".")[2].removesuffix(".velocity") for name in names}


@pytest.mark.parametrize(
    "name", ["timm/mobilenetv3_small_050", "timm/test_efficientnet", "mnasnet0_5", "squeezenet1_1"]
)
def test_the_first_loss_of_a_backbone_is_that_of_guessing(name):
    unmoved = {"name": "sgd", "lr": 1e-9}
    trainer = make_trainer({**FEW, "model": scratch(name, 32), "train.optimizer": unmoved})
    trainer.run_epoch()
    assert trainer.history.epochs[0].train_loss == pytest.approx(math.log(10), abs=0.02)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_only_a_modules_weight_matrices_are_decayed(optimizer):
    Path("net.py").write_text(TRANSFORMER)
    layers = ["out", "patches", "mixer.free", "attention.out_proj"]
    expected = {f"{layer}.weight" for layer in layers} | {"attention.in_proj_weight", "w1"}
    assert decayed({"module": "net.py:Net"}, optimizer) == expected


def test_muon_leaves_out_the_head_wherever_the_module_defines_it():
    Path("net.py").write_text(TRANSFORMER)
    layers = ["patches", "mixer.free", "attention.out_proj"]
    expected = {f"{layer}.weight" for layer in layers} | {"attention.in_proj_weight", "w1"}
    assert under_muon({"module": "net.py:Net"}) == expected


def test_muon_leaves_out_the_tokens_and_both_heads_of_a_distilled_transformer():
    model = scratch("timm/deit_tiny_distilled_patch16_224", 32, depth=1, img_size=32)
    layers = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    expected = {"patch_embed.proj.weight", *(f"blocks.0.{layer}.weight" for layer in layers)}
    assert under_muon(model) == expected


@pytest.mark.parametrize(
    ("model", "spared", "matrix"),
    [
        (scratch("convnext_tiny", 32), ["layer_scale"], "classifier.2.weight"),
        (scratch("swin_v2_t", 32), ["logit_scale"], "head.weight"),
        (scratch("vit_b_32", 64), ["class_token", "pos_embedding"], "conv_proj.weight"),
        (
            scratch("timm/swinv2_cr_tiny_224", 64, img_size=64, embed_dim=12),
            ["logit_scale"],
            "head.fc.weight",
        ),
        (
            scratch("timm/swinv2_tiny_window8_256", 64, img_size=64, embed_dim=12),
            ["cpb_mlp"],
            "head.fc.weight",
        ),
    ],
)
def test_a_backbones_tables_and_scales_are_not_decayed(model, spared, matrix):
    names = decayed(model, "adamw")
    assert matrix in names
    every = dict(make_trainer({**FEW, "model": model}).model.named_parameters())
    for word in spared:
        assert any(word in name for name in every)
        assert not any(word in name for name in names)


@pytest.mark.parametrize(("before", "after"), [("adamw", "muon"), ("sgd", "muon"), ("muon", "sgd")])
def test_the_checkpoint_of_another_optimizer_is_still_refused(before, after):
    checkpoint = make_trainer({"train.optimizer": before}).checkpoint()
    with pytest.raises(InputError, match="does not fit"):
        make_trainer({"train.optimizer": after}, start=checkpoint)
