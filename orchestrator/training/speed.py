"""Measures how fast a device is, for `model: auto`, `workers: auto`, time limits and `check`."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.devices.base import Device
from orchestrator.devices.cpu_convolution import adopt_layers
from orchestrator.devices.global_state import seeded
from orchestrator.devices.hardware import get_device
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.devices.threads import limited_threads
from orchestrator.models.build import build_network
from orchestrator.models.plan import ModelPlan
from orchestrator.spec.train import Precision

_SECONDS_FOR_A_BLOCK, _SECONDS_FOR_A_NETWORK = 0.16, 1
_FIRST_IMAGES, _GROWTH, _MOST_REPEATS = 4, 3, 2
# One block of ViT-S is timed on a 140-pixel image, and scaled to its 12 blocks at 224 pixels.
_WIDTH, _HEADS, _TOKENS = 384, 6, 101
_TO_WHOLE_NETWORK = 12 * 257 / _TOKENS * 1.1
_MOST_IMAGES = 256
_COPIED_BYTES = 1 << 26


class Speed(NamedTuple):
    """The seconds that ViT-S/14 takes for an image of 224 pixels, in fast and in full precision."""

    forward: float
    scoring: float


class PassTime(NamedTuple):
    """The seconds of a forward and a backward pass, which are infinite if it does not fit."""

    eager: float
    graphed: float
    """Only the time in which the device works, which is all that a CUDA graph takes."""


@limited_threads()
@keep_freed_memory()
@torch.no_grad()
def measure_speed(device_name: str, precision: Precision) -> Speed:
    """Time one block of a vision transformer, which takes a fraction of a second."""
    from timm.models.vision_transformer import Block  # It takes seconds to load.

    with seeded(0):
        block = Block(_WIDTH, _HEADS, qkv_bias=True, init_values=1).eval().to(device_name)
        tokens = torch.randn(_MOST_IMAGES, _TOKENS, _WIDTH).to(device_name)
    adopt_layers(block)

    def seconds_in(precision: Precision) -> float:
        device = get_device(torch.device(device_name), precision)
        most = min(device.evaluation_batch_size(4 * _WIDTH * _TOKENS), _MOST_IMAGES)
        with device.inference(block):
            each = seconds_per_image(
                lambda images: block(tokens[:images])[0, 0, 0].item(), most, _SECONDS_FOR_A_BLOCK
            )
        return each * _TO_WHOLE_NETWORK

    return Speed(seconds_in(precision), seconds_in("fp32"))


@limited_threads()
@keep_freed_memory()
def time_network(
    plan: ModelPlan, device_name: str, precision: Precision, batch_size: int
) -> tuple[float, float]:
    """Return the seconds to train all layers on one image, and to score one, with blank weights."""
    device = get_device(torch.device(device_name), precision)
    network = build_network(plan, device.torch_device)

    with device.seeded(0):
        step = partial(_train_on_blanks, network, plan, device)
        training = seconds_per_image(step, batch_size, _SECONDS_FOR_A_NETWORK)
    with get_device(device.torch_device).inference(network):
        most = device.evaluation_batch_size(plan.widest)
        return training, seconds_per_image(
            lambda n: network(_blanks(plan, device, n)).sum().item(),
            most,
            _SECONDS_FOR_A_NETWORK / 3,
        )


def time_pass(plan: ModelPlan, device: Device, images: int) -> PassTime:
    """Time the training of all layers on a batch of so many images."""
    try:
        step = partial(_train_on_blanks, build_network(plan, device.torch_device), plan, device)
        with device.seeded(0), device.exact_kernels(autotune=False):
            step(images)
            eager = min(_timed(step, images) for _ in range(_MOST_REPEATS))
            return PassTime(eager, min(device.busy_seconds(partial(step, images)) or eager, eager))
    except torch.OutOfMemoryError:
        return PassTime(math.inf, math.inf)


def copy_speed() -> float | None:
    """Return the bytes a second from this process's first GPU to its last, if it has several."""
    if (last := torch.cuda.device_count() - 1) < 1:
        return None
    block = torch.zeros(_COPIED_BYTES, dtype=torch.uint8, device="cuda:0")

    def copy(times: int) -> None:
        for _ in range(times):
            block.to(f"cuda:{last}")[0].item()

    return _COPIED_BYTES / seconds_per_image(copy, _FIRST_IMAGES, _SECONDS_FOR_A_BLOCK)


def seconds_per_image(work: Callable[[int], object], most_images: int, seconds: float) -> float:
    """Time `work` on ever larger batches, which are more efficient, for about so many seconds."""
    images = min(_FIRST_IMAGES, most_images)
    while True:
        work(images)  # The first call with a new shape prepares kernels, and is given new memory.
        took = _timed(work, images)
        if images == most_images or _GROWTH * took > seconds / 2:
            break
        images = min(_GROWTH * images, most_images)
    # Other processes only ever make a call slower, so the fastest one counts.
    repeats = _MOST_REPEATS if took < seconds / 4 else int(took < seconds)
    return min([took, *(_timed(work, images) for _ in range(repeats))]) / images


def _blanks(plan: ModelPlan, device: Device, images: int) -> Tensor:
    pixels = torch.zeros(max(images, 2), *plan.shape, device=device.torch_device)
    return pixels.contiguous(memory_format=torch.channels_last)


def _train_on_blanks(network: nn.Module, plan: ModelPlan, device: Device, images: int) -> None:
    with device.autocast():
        loss = network(_blanks(plan, device, images)).float().sum()
    loss.backward()
    loss.item()


def _timed(work: Callable[[int], object], images: int) -> float:
    started = time.perf_counter()
    work(images)
    return time.perf_counter() - started
