"""The CUDA path on the simulated GPU of `fake_cuda`, and planted faults that it must notice."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest
import torch
from fake_cuda import FakeGpu, Stream, prepare_process
from helpers import NOISY_LAYERS, hooks, make_trainer
from painted import measured_pictures, tagged_pictures, write_table
from safetensors.torch import save_file
from torch import nn

from orchestrator.data import augment
from orchestrator.devices import cuda
from orchestrator.devices.cpu_layers import AvgPool
from orchestrator.models.plan import ModelPlan
from orchestrator.spec.data import Augmentation
from orchestrator.spec.train import Optimizer, Precision
from orchestrator.training import factory
from orchestrator.training.checkpoints import Checkpoint, Snapshot
from orchestrator.training.optimizers import FusedOptimizer
from orchestrator.training.trainer import Trainer

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
POOLING_MODULE = """
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(channels, 4, 3), nn.Linear(4, classes)

    def forward(self, images):
        return self.head(F.avg_pool2d(self.conv(images), 3, 1, 1).mean((2, 3)))

class Permuting(Net):
    # As in PoolFormer, a norm gives channels-last outputs whatever layout the network has.
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.norm, self.pool = nn.LayerNorm(4), nn.AvgPool2d(3, 1, 1)

    def forward(self, images):
        features = self.norm(self.conv(images).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(self.pool(features).mean((2, 3)))
"""


def names_in(union, field):
    return [name for each in get_args(union) for name in get_args(each.__annotations__[field])]


def pooling_layers(filters):
    pool = {"avg_pool": {"size": 3, "stride": 1, "padding": "same"}}
    return {"model.layers": [{"conv": filters}, pool, {"dense": "classes"}]}


def backbone(name, **args):
    model = {"backbone": name, "pretrained": False, "input_size": 32, "args": args}
    return {"model": model, "train.batch_size": 16}


TASKS = {
    "classes": {"data.path": "classes.csv", "train.class_weights": "balanced"},
    "tags": {"data.path": "tags.csv", "train.class_weights": "balanced"},
    "numbers": {"data.path": "numbers.csv", "task": "regression"},
}
AUGMENTATIONS = names_in(Augmentation, "kind")
OPTIMIZERS = names_in(Optimizer, "name")
MODULE = {"model": {"module": "net.py:Net"}}
VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 32}
PRETRAINED = {
    **backbone("timm/test_vit", **VIT, pretrained_cfg_overlay={"file": "vit.safetensors"}),
    "model.pretrained": True,
}
PADDED_POOLS = {
    "layers": pooling_layers(4),
    "one-channel": pooling_layers(1),
    "module": MODULE,
    "permuting-module": {"model": {"module": "net.py:Permuting"}},
}
BACKBONES = {
    "vit": backbone("timm/test_vit", **VIT, drop_path_rate=0.1),
    "resnet": backbone("timm/test_resnet"),
    "squeezenet": backbone("squeezenet1_1"),
}


@contextmanager
def plain_errors():
    """Some errors of PyTorch cannot be pickled, and so could not leave the GPU's process."""
    try:
        yield
    except Exception as error:
        raise AssertionError(str(error)) from error


def observe(folder, changes, precision, free_bytes, fault):
    """Train on the fake GPU, and return what happened in the last epoch and in a resume."""
    data = {"source": "csv", "path": "classes.csv", "validation": 0.2, "test": False}
    changes = {"data": data, "train.batch_size": 14, "train.diagnose": False, **changes}
    seen, gpu = SimpleNamespace(), FakeGpu(free_bytes)
    cuda._copy_stream.cache_clear()

    def start_epoch(trainer):
        gpu.syncs, gpu.replays, gpu.uploaded_bytes = [], 0, 0

    def end_steps(trainer, recent):
        seen.training_types, gpu.product_types = gpu.product_types, set()
        gpu.syncs = []

    def end_step(trainer):
        seen.syncs, seen.replays, seen.uploaded = list(gpu.syncs), gpu.replays, gpu.uploaded_bytes

    def end_validation(trainer, scores):
        seen.validation_types, gpu.product_types, gpu.syncs = gpu.product_types, set(), []

    watcher = hooks(
        on_epoch_start=start_epoch,
        on_step_end=end_step,
        on_metrics=end_steps,
        on_validation_end=end_validation,
    )
    planted = FAULTS[fault][0]() if fault else nullcontext()
    with plain_errors(), chdir(folder), gpu.installed(), planted:
        trainer = make_trainer(changes, "cuda", precision)
        while not trainer.is_done:
            trainer.run_epoch(watcher)
        checkpoint = trainer.checkpoint()
        seen.syncs += gpu.syncs
        checkpoint.save(Path("checkpoint"))
        stored = Checkpoint.load(Path("checkpoint"))
        seen.is_saved_whole = all(each.isfinite().all() for each in stored.weights.values())
        loader = trainer.factory.train_loader
        seen.is_resident = loader.resident is not None
        seen.pixels = len(loader.split) * loader.image_values
        seen.has_features, seen.padded_pools = bool(trainer.factory.frozen), gpu.padded_pools
        seen.steps, seen.uncaptured = trainer.lr_schedule.steps_per_epoch, stored.history.uncaptured
        trainer.restore(stored)
        trainer.callbacks[1].probe.now()
    return seen


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains on the fake GPU in another process, and checks what must hold for any spec."""
    import timm

    folder = tmp_path_factory.mktemp("fake-cuda")
    with chdir(folder):
        tags, numbers = tagged_pictures(60, "tagged"), measured_pictures(60, "measured")
        write_table("classes.csv", "file,label", [(k, "abcd"[len(v)]) for k, v in tags.items()])
        write_table("tags.csv", "file,tags", [(k, ";".join(v)) for k, v in tags.items()])
        write_table("numbers.csv", "file,label", [(k, v[0]) for k, v in numbers.items()])
        Path("net.py").write_text(POOLING_MODULE)
        save_file(timm.create_model("test_vit", **VIT).state_dict(), "vit.safetensors")

    def train(changes, precision="bf16", free_bytes=1 << 33, fault=None):
        seen = process.submit(observe, folder, changes, precision, free_bytes, fault).result()
        assert not seen.uncaptured, f"the step was not captured: {seen.uncaptured}"
        assert not seen.syncs, f"training waits for the GPU: {seen.syncs}"
        assert seen.replays == (0 if "module" in changes.get("model", {}) else seen.steps)
        assert seen.is_saved_whole, "the checkpoint was written before its copies had ended"
        if not seen.has_features:
            assert seen.validation_types == {TYPES[precision]}, "validation has another precision"
        return seen

    with ProcessPoolExecutor(1, get_context("spawn"), prepare_process) as process:
        yield train


@pytest.mark.parametrize("precision", get_args(Precision))
@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_in_every_precision(train, task, precision):
    seen = train({**TASKS[task], "data.augment": ["mixup"]}, precision)
    assert seen.training_types == {TYPES[precision]}


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_every_augmentation_stays_on_the_gpu(train, augmentation):
    train({"data.augment": [augmentation]})


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_is_captured_with_loss_scaling_clipping_and_accumulation(train, optimizer):
    options = {"train.accumulate": 2, "train.clip_norm": 1, "train.weight_averaging": 0.9}
    options |= {"model.layers": NOISY_LAYERS, "train.batch_size": 16}
    train({**options, "train.optimizer": optimizer}, "fp16")


def test_views_are_validated_in_mixed_precision(train):
    train({"data.test_augment": ["flip", "shift"]})


def test_images_are_uploaded_once_if_they_fit_and_else_in_every_epoch(train):
    resident, streamed = train({}), train({}, free_bytes=1000)
    assert (resident.is_resident, streamed.is_resident) == (True, False)
    assert resident.uploaded < resident.pixels / 10
    assert streamed.uploaded > streamed.pixels


@pytest.mark.parametrize("name", BACKBONES)
def test_backbones_are_captured(train, name):
    train(BACKBONES[name])


@pytest.mark.parametrize("blocks", [0, 1])
def test_a_linear_probe_is_followed_by_steps_on_frozen_features(train, blocks):
    changes = {"model.linear_probe": True, "model.trainable_blocks": blocks, "train.epochs": 3}
    assert train({**PRETRAINED, **changes}).has_features


@pytest.mark.parametrize("name", PADDED_POOLS)
def test_no_padded_average_pool_is_trained_with_the_channels_last(train, name):
    assert train(PADDED_POOLS[name]).padded_pools


def before(owner, name, action):
    """Return a fault that does something more at the start of a method."""
    method = getattr(owner, name)
    return instead(owner, name, lambda self, *rest: (action(self), method(self, *rest))[1])


def instead(owner, name, replacement):
    return lambda: mock.patch.object(owner, name, replacement)


def in_step(action):
    return before(Trainer, "train_step", action)


def mask_on_the_cpu(pixels, length, offset):
    return torch.arange(pixels) >= offset[:, None]


def blocking_upload(device, tensor):
    return tensor.to(device.torch_device)


def move_lr_to_the_cpu(optimizer):
    optimizer.lr = torch.zeros(())


FAULTS = {
    "cpu-tensor": (
        instead(augment, "_interval", mask_on_the_cpu),
        {"data.augment": ["erase"]},
        "cpu( and|,) cuda|cuda:0( and|,) cpu",
    ),
    "item": (in_step(lambda trainer: trainer.loss_sum.item()), {}, "not captured.*item"),
    "eager-item": (in_step(lambda trainer: trainer.loss_sum.item()), MODULE, "waits.*item"),
    "constant": (in_step(lambda _: torch.tensor(1, device="cuda")), {}, "not captured.*upload"),
    "cpu-draw": (in_step(lambda _: torch.rand(1)), {}, "one draw of the CPU"),
    "cpu-lr": (before(FusedOptimizer, "step", move_lr_to_the_cpu), {}, "a tensor on the CPU"),
    "blocking": (instead(cuda.CudaDevice, "upload", blocking_upload), {}, "blocking upload"),
    "unpinned": (instead(torch.Tensor, "pin_memory", lambda self: self), {}, "not pinned"),
    "unawaited": (instead(Stream, "wait_stream", lambda *_: None), {}, "before its upload"),
    "unrecorded": (instead(torch.Tensor, "record_stream", lambda *_: None), {}, "record_stream"),
    "early-save": (
        instead(Snapshot, "__getitem__", lambda self, name: self._copies[name]),
        {},
        "before its copies",
    ),
    "fp32-validation": (
        instead(factory, "MixedPrecision", lambda network, device: network),
        {},
        "another precision",
    ),
    "pool-layer": (
        instead(AvgPool, "forward", nn.AvgPool2d.forward),
        PADDED_POOLS["layers"],
        "channels-last",
    ),
    "pool-function": (instead(ModelPlan, "is_channels_last_on", lambda *_: True), MODULE, "-last"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_noticed(train, fault):
    _, changes, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        train(changes, fault=fault)
