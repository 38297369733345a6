"""Chooses how many GPUs train one model under `workers: auto`, by timing a few steps on one."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch

from orchestrator.data.sampling import batch_sizes
from orchestrator.devices.hardware import get_device
from orchestrator.launchers.placement import Machine
from orchestrator.models.plan import ModelPlan
from orchestrator.runs.records.data import DataSummary
from orchestrator.spec.root import Spec
from orchestrator.training.plan import (
    LEAST_IMAGES_FOR_BATCH_NORM,
    images_per_pass,
    plan_trainable_model,
)
from orchestrator.training.speed import PassTime, copy_speed, time_pass

# GPUs cost money, so more of them must gain at least this.
_WORTHWHILE = 1.25
_LEAST_IMAGES = 4
_RAY_START_SECONDS = 15
# One node cannot measure the network, so a link of 25 Gbit/s is assumed.
_BYTES_A_SECOND_BETWEEN_NODES = 3e9
_BYTES_PER_GRADIENT = 4
_HIDDEN_BY_BACKWARD = 0.5


def time_world_size(spec: Spec, data: DataSummary, machine: Machine) -> int:
    """Time passes on a GPU of this machine, and return the number of workers that pays."""
    plan, device = plan_trainable_model(spec, data), torch.device(machine.device)
    timed = partial(time_pass, plan, get_device(device, machine.precision))
    try:
        return fastest_world_size(
            spec, plan, data.count("train"), machine, timed, cache(copy_speed)
        )
    finally:
        get_device(device).release_memory()


def fastest_world_size(
    spec: Spec,
    plan: ModelPlan,
    images: int,
    machine: Machine,
    timed: Callable[[int], PassTime],
    speed_between_gpus: Callable[[], float | None],
) -> int:
    """Return the fewest workers that would finish nearly as soon as any number of them."""
    train = spec.train
    frozen_epochs = train.epochs if spec.model.trainable_blocks == 0 else spec.model.head_epochs
    epochs = max(train.epochs - frozen_epochs, 1)
    steps = min(epochs * len(batch_sizes(images, train.batch_size)), train.steps or math.inf)

    def run_seconds(workers: int) -> float:
        one_pass = timed(images_per_pass(train, images, workers))
        if workers == 1:
            return (
                steps
                * train.accumulate
                * (one_pass.eager if spec.model.module else one_pass.graphed)
            )
        speed = speed_between_gpus() if workers <= machine.gpus else None
        sent = 2 * (workers - 1) / workers * _BYTES_PER_GRADIENT * plan.parameters
        exchange = sent / (speed or _BYTES_A_SECOND_BETWEEN_NODES)
        waiting = max(exchange - _HIDDEN_BY_BACKWARD * one_pass.eager, 0)
        return _RAY_START_SECONDS + steps * (train.accumulate * one_pass.eager + waiting)

    seconds = {1: run_seconds(1)}
    if min(seconds[1], train.time or math.inf) < 2 * _RAY_START_SECONDS:
        return 1
    # Smaller shares would need SyncBatchNorm, whose cost one GPU cannot measure.
    least_images = LEAST_IMAGES_FOR_BATCH_NORM if plan.norms else _LEAST_IMAGES
    most = min(machine.nodes * machine.gpus, images_per_pass(train, images, 1) // least_images)
    sizes = {most, *(2**power for power in range(most.bit_length()))} - {0, 1}
    seconds |= {size: run_seconds(size) for size in sizes}
    return min(size for size in seconds if seconds[size] <= _WORTHWHILE * min(seconds.values()))
