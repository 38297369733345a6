"""`model.input_size` works for backbones that are built for one size, or is refused helpfully."""

import re

import pytest
import timm
import torch
from helpers import make_trainer, tiny
from safetensors.torch import save_file

from orchestrator import InputError, check, load_run, submit

FEW = {"data.limit": 20, "train.epochs": 1}
SMALL_VIT = {"depth": 1, "embed_dim": 12}


def backbone(name, size, pretrained=False, **args):
    model = {"backbone": name, "pretrained": pretrained, "input_size": size, "args": args}
    return {**FEW, "model": model}


@pytest.mark.parametrize(
    "changes",
    [
        backbone("timm/vit_small_patch14_dinov2", 56, **SMALL_VIT),
        backbone("timm/deit_tiny_distilled_patch16_224", 48, **SMALL_VIT),
        backbone("timm/swin_tiny_patch4_window7_224", 64, embed_dim=12),
        backbone("timm/mixer_s32_224", 64),
    ],
    ids=["dinov2", "deit", "swin", "mixer"],
)
def test_a_fixed_size_backbone_trains_and_loads_at_another_size(changes):
    run = submit(tiny(changes))
    assert check(tiny(changes)).layers[0].shape == (3, *[changes["model"]["input_size"]] * 2)
    assert len(load_run(run.path).predict(torch.zeros(2, 28, 28).byte().numpy())) == 2


def test_a_pretrained_position_table_is_resampled():
    """The weights are a stand-in, in a local file."""
    stored = timm.create_model("deit_tiny_patch16_224", **SMALL_VIT).state_dict()
    stored["pos_embed"][:, 1:] = torch.arange(12.0)
    save_file(stored, "weights.safetensors")
    local = {"pretrained_cfg_overlay": {"file": "weights.safetensors"}}
    trainer = make_trainer(backbone("timm/deit_tiny_patch16_224", 48, True, **SMALL_VIT, **local))
    loaded = trainer.model.backbone.state_dict()
    torch.testing.assert_close(loaded["pos_embed"][0, 1:], torch.arange(12.0).expand(9, 12))
    assert loaded["blocks.0.attn.qkv.weight"].equal(stored["blocks.0.attn.qkv.weight"])


def test_a_backbone_that_adapts_to_any_size_keeps_the_weights_that_stored_runs_have():
    args = {**SMALL_VIT, "dynamic_img_size": True}
    trainer = make_trainer(backbone("timm/deit_tiny_patch16_224", 48, **args))
    assert trainer.model.backbone.pos_embed.shape == (1, 197, 12)


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        (backbone("timm/vit_small_patch14_dinov2", 64, **SMALL_VIT), [56, 70, 518]),
        (backbone("timm/deit_tiny_patch16_224", 64, **SMALL_VIT, img_size=32), [32]),
        (backbone("timm/mixer_b16_224", 64, pretrained=True), [224]),
        (backbone("squeezenet1_1", 8), [28, 224]),
    ],
    ids=["patches", "args", "pretrained", "too small"],
)
def test_a_size_that_cannot_work_is_refused_with_sizes_that_do(changes, sizes):
    with pytest.raises(InputError, match=r"model\.input_size: .* cannot take") as caught:
        check(tiny(changes))
    assert re.findall(r"\d+", str(caught.value).partition("work:")[2]) == list(map(str, sizes))
    assert check(tiny({**changes, "model.input_size": sizes[0]})).parameters
