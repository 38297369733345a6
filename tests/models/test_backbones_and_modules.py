"""Backbones, the user's own modules, and the spec that `init` writes."""

import gc
import shutil
import weakref
from copy import deepcopy
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import cli, make_trainer, tiny, untimed, write_pictures
from PIL import Image
from safetensors.torch import load_file, save_file

from orchestrator import InputError, check, init, load_run, resume, submit
from orchestrator.launchers.local import LocalLauncher
from orchestrator.models import backbones, tracing
from orchestrator.models.backbones import (
    _without_head,
    backbone_side,
    blank_backbone,
    make_backbone,
)
from orchestrator.models.build import build_network, initialise
from orchestrator.models.parameters import backbone_heads
from orchestrator.models.plan import plan_model
from orchestrator.models.weight_files import TorchvisionFile
from orchestrator.spec.loading import load_spec
from orchestrator.spec.model import ModelSpec
from orchestrator.training.distributed import convert_sync_batchnorm
from orchestrator.training.speed import Speed

FEW = {"data.limit": 60, "train.precision": "fp32", "train.optimizer.lr": 1e-3}
TUTORIAL_NET = """
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, in_channels, width=4):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, width, 3, 2)
        self.unused = nn.Linear(2, 2)
        self.head = nn.LazyLinear(num_classes)

    def forward(self, x):
        x = F.relu(self.conv(x))
        return F.log_softmax(self.head(x.view(x.size(0), -1)), dim=1)
"""


def own(code, name="Net", **args):
    Path("my nets.py").write_text(code)
    return tiny({"model": {"module": f"my nets.py:{name}", "args": args}})


def test_a_tutorials_module_trains_and_travels_with_its_run():
    run = submit(own(TUTORIAL_NET, width=8), out="run")
    assert run.result.validation.accuracy > 0.7
    assert run.result.parameters == 80 + 6 + 8 * 13 * 13 * 10 + 10
    Path("my nets.py").unlink()
    shutil.move("run", "moved")
    assert len(resume("moved", epochs=3).history) == 3
    assert load_run("moved").evaluate().accuracy > 0.7
    # Only commands that need the network run its file.
    Path("moved/code/my nets.py").write_text("raise SystemExit(9)")
    assert cli("show", "moved").returncode == 0


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def Net(:", "SyntaxError"),
        ("import missing", r"my nets.py:1: ModuleNotFoundError"),
        ("from blocks import Block", "imports its neighbour blocks"),
        ("class Nett: ...", "has no 'Net'; did you mean 'Nett'"),
        ("Net = dict", "ValueError|not an nn.Module"),
        (
            TUTORIAL_NET.replace("in_channels, width, 3", "3, width, 3"),
            "my nets.py:13: RuntimeError",
        ),
        (
            TUTORIAL_NET.replace("Linear(num_classes)", "Linear(5)"),
            "gives 2x5, but the data has 10",
        ),
        (TUTORIAL_NET.replace("log_softmax", "softmax"), "ends with a softmax"),
    ],
)
def test_a_mistake_in_a_module_is_found_before_training(code, message):
    Path("blocks.py").touch()
    with pytest.raises(InputError, match=f"model.module: .*({message})"):
        check(own(code))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"backbone": "resnet81"}, "did you mean 'resnet18'"),
        ({"backbone": "resnet18", "layers": ["flatten"]}, "not layers and backbone"),
        ({"backbone": "resnet18", "init": "he"}, "model.init: is not an option"),
        ({"backbone": "resnet18", "pretrained": False, "freeze_epochs": 1}, "random weights"),
        ({"backbone": "vit_b_32", "input_size": 64}, "was pretrained at 224"),
        ({"module": "nets.py"}, "expected a file and a class"),
    ],
)
def test_a_model_that_makes_no_sense_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        check(tiny({"model": model}))


@pytest.mark.parametrize("name", ["squeezenet1_1", "googlenet", "timm/test_vit"])
def test_a_backbone_is_fitted_to_the_channels_and_classes(name):
    size = {} if "vit" in name else {"input_size": 48}
    model = ModelSpec(backbone=name, pretrained=False, **size)
    model_plan = plan_model(model, (1, 28, 28), classes=7)
    network = build_network(model_plan, torch.device("cpu"))
    initialise(network, model_plan, seed=0)
    grey = torch.randn(2, 1, 28, 28)
    rgb = F.interpolate(grey, size.get("input_size", 160), mode="bilinear").repeat(1, 3, 1, 1)
    torch.testing.assert_close(network.adapter(grey), rgb)
    scores = network(grey)
    assert scores.shape == (2, 7)
    scores.sum().backward()
    assert all(each.grad is not None for each in network.parameters())
    assert next(network.parameters()).grad.any()


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "timm/test_vit", "timm/levit_128s"])
def test_a_copy_of_the_template_computes_what_the_library_builds(name):
    model = ModelSpec(backbone=name, pretrained=False)
    made, copy = make_backbone(model, 3, seed=1, with_weights=False), blank_backbone(model, 3)
    copy.network.load_state_dict(made.network.state_dict())
    images = torch.randn(2, 3, made.side, made.side)
    assert copy.network(images).equal(made.network(images))
    assert not any(each.any() for each in blank_backbone(model, 3).network.parameters())


@pytest.fixture
def constructions(monkeypatch):
    """Lists a weak reference to each network that timm gives weights, as if in a new process."""
    made, create = [], timm.create_model

    def recording(*args, **options):
        if not next((network := create(*args, **options)).parameters()).is_meta:
            made.append(weakref.ref(network))
        return network

    monkeypatch.setattr(timm, "create_model", recording)
    forget_plans()
    return made


def forget_plans():
    backbones._template.cache_clear()
    tracing._cached_trace.cache_clear()


def pretrained_stand_in():
    save_file(timm.models.resnet.test_resnet().state_dict(), "weights.safetensors")
    local = {"pretrained_cfg_overlay": {"file": "weights.safetensors"}}
    return {"backbone": "timm/test_resnet", "args": local}


def test_commands_construct_a_backbone_sparingly_and_keep_none(constructions):
    write_pictures(Path("photos"), 40, "ab")
    data = {"source": "folder", "path": "photos"}
    # The diagnosis of a run that has not learned would draw its first weights again.
    train = {"epochs": 1, "diagnose": False}
    spec = tiny({"data": data, "model": pretrained_stand_in(), "train": train, "seed": 3})

    def count(command):
        forget_plans()
        before = len(constructions)
        command()
        return len(constructions) - before

    assert count(lambda: check(spec)) == 1
    assert count(lambda: submit(spec, out="run")) == 1
    assert count(lambda: load_run("run").predict("photos")) == 1
    gc.collect()
    assert not any(each() for each in constructions)


@pytest.mark.parametrize(("name", "side"), [("inception_v3", 299), ("timm/test_vit", 160)])
def test_a_backbones_own_side_is_found_without_constructing_it(name, side, monkeypatch):
    monkeypatch.delattr(backbones, "_construct")
    assert backbone_side(ModelSpec(backbone=name)) == side


def test_a_backbone_that_is_held_serves_the_whole_run(constructions):
    spec = tiny({**FEW, "model": pretrained_stand_in() | {"input_size": 32}, "seed": 3})
    held = make_backbone(load_spec(spec)[0].model, 10, seed=3, with_weights=True)
    before = deepcopy(held.network.state_dict())
    make_trainer(spec).run_epoch()
    assert len(constructions) == 1
    torch.testing.assert_close(held.network.state_dict(), before)


@pytest.mark.parametrize("name", ["mnasnet0_5", "timm/test_vit"])
def test_a_backbone_is_stored_loaded_and_exported(name):
    model = {"backbone": name, "pretrained": False, **({} if "vit" in name else {"input_size": 32})}
    run = submit(tiny({**FEW, "data.limit": 20, "train.epochs": 1, "model": model}))
    assert len(resume(run.path, epochs=2).history) == 2
    assert run.export(format="onnx" if "vit" in name else "pt2").stat().st_size > 1e6


def test_an_absurd_input_size_is_refused_without_being_tried():
    huge = {"backbone": "resnet18", "pretrained": False, "input_size": 4096}
    with pytest.raises(InputError, match=r"train\.batch_size: this batch needs at least"):
        submit(tiny({"model": huge, "data.limit": None, "train.batch_size": 4096}))


def test_a_vits_weights_are_found_under_their_old_names():
    network = torchvision.models.VisionTransformer(16, 8, 1, 1, 4, 8, num_classes=3)
    old = {
        key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): tensor + 1
        for key, tensor in network.state_dict().items()
    }
    loaded = _without_head(old, network, 3)
    network.load_state_dict(old)  # torchvision's own renaming, once the version is missing.
    for key, tensor in network.state_dict().items():
        assert key.startswith("heads") or tensor.equal(loaded[key])


def test_sharing_batch_norm_between_gpus_keeps_timms_activations():
    network, images = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    before = network(images)
    shared = convert_sync_batchnorm(network).eval()
    assert any(isinstance(each, torch.nn.SyncBatchNorm) for each in shared.modules())
    torch.testing.assert_close(shared(images), before)


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("deit_tiny_distilled_patch16_224", ["head", "head_dist"]),
        ("levit_128s", ["head.linear", "head_dist.linear"]),
        ("crossvit_tiny_240", ["head.0", "head.1"]),
        ("volo_d1_224", ["aux_head", "head"]),
    ],
)
def test_every_head_of_a_network_with_several_is_found(name, heads):
    with torch.device("meta"):
        assert backbone_heads(timm.create_model(name, num_classes=3), 3) == heads


def test_torchvisions_weights_and_scaling_are_used_and_frozen_at_first(monkeypatch, tmp_path):
    """The weights are a stand-in, in the folder where torchvision keeps its downloads."""
    stored = torchvision.models.shufflenet_v2_x0_5().state_dict()
    (folder := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    url = torchvision.models.get_model_weights("shufflenet_v2_x0_5").DEFAULT.url
    torch.save(stored, folder / url.rpartition("/")[2])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    changes = {
        **FEW,
        "model": {"backbone": "shufflenet_v2_x0_5", "input_size": 32, "freeze_epochs": 1},
    }
    trainer = make_trainer(changes)
    assert (trainer.scaler.offset.flatten() / 255).tolist() == pytest.approx([0.485, 0.456, 0.406])

    def changed():
        now = trainer.model.backbone.state_dict()
        return {
            key
            for key in stored
            if now[key].shape != stored[key].shape or not now[key].equal(stored[key])
        }

    trainer.run_epoch()
    assert changed() == {"fc.weight", "fc.bias"}
    resumed = make_trainer(changes, start=trainer.checkpoint())
    trainer.run_epoch(), resumed.run_epoch()
    assert "conv1.0.weight" in changed()
    assert untimed(resumed.history.epochs) == untimed(trainer.history.epochs)


@pytest.mark.online
def test_init_then_submit_puts_a_new_head_on_a_pretrained_backbone(monkeypatch):
    # At this speed, only the smallest backbone is a candidate, so only that is downloaded.
    monkeypatch.setattr(LocalLauncher, "measure_speed", lambda *_: Speed(1e4, 1e4))
    write_pictures(Path("my photos"), 160, "abcd")
    stated = {"train.epochs": 1, "train.time": "10m", "data.size": 96}
    run = submit(init("my photos", out="specs/photos.yaml", overrides=stated))
    if "cannot get the weights" in " ".join(run.result.notes):
        pytest.skip("the weights cannot be downloaded here")
    theirs = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).state_dict()
    ours = load_file(run.path / "model.safetensors")
    assert ours["0.backbone.conv_head.weight"].equal(theirs["conv_head.weight"])
    assert ours["0.backbone.classifier.weight"].shape == (4, 1280)
    assert run.evaluate().confusion == run.result.test.confusion
    assert run.result.test.accuracy > 0.7


def test_init_suits_the_recipe_to_the_data_and_overwrites_nothing():
    write_pictures(Path("digits"), 60)
    assert cli("init", "digits").returncode == 0
    assert load_spec("digits.yaml")[0].model.auto
    assert cli("init", "digits").returncode == 2

    for index in range(14):
        (folder := Path("photos", "rare" if index < 2 else "common")).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (400, 300 + index), (index, 0, 0)).save(folder / f"{index}.jpg")
    spec, _ = load_spec(init("photos"))
    assert (spec.data.validation, spec.train.class_weights) == (0.15, "balanced")


def test_a_spec_is_checked_before_its_weights_are_downloaded(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    downloads = []
    monkeypatch.setattr(TorchvisionFile, "download", lambda *a, **_: downloads.append(a))
    changes = {"model": {"backbone": "resnet18", "input_size": 32}, "train.class_weights": {"x": 2}}
    with pytest.raises(InputError, match="no such class"):
        submit(tiny(changes))
    assert downloads == []
