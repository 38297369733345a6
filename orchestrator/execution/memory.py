"""A low estimate of the memory that training takes, to refuse what surely cannot fit."""

import math

from orchestrator.errors import SpecError
from orchestrator.models.blueprint import Blueprint
from orchestrator.spec.train import TrainSpec

# Weights, gradients, the best weights, and the optimizer's state with its saved copy.
_BYTES_PER_PARAMETER = 20
# Half of the layers' outputs, in 16 bits, wait for the backward pass.
_BYTES_PER_VALUE = 1


def least_bytes(blueprint: Blueprint, images: int) -> int:
    return (
        blueprint.parameters * _BYTES_PER_PARAMETER + images * blueprint.values * _BYTES_PER_VALUE
    )


def images_per_pass(train: TrainSpec, train_count: int, workers: int) -> int:
    return math.ceil(min(train.batch_size, train_count) / (workers * train.accumulate))


def require_fit(blueprint: Blueprint, images: int, memory: int) -> None:
    needed = least_bytes(blueprint, images)
    if needed <= memory:
        return
    shortfall = f"needs at least {needed / 1e9:,.1f} GB, and a worker has {memory / 1e9:,.1f} GB"
    if least_bytes(blueprint, 1) > memory:
        raise SpecError(f"model.{blueprint.model.kind}", f"training this network {shortfall}")
    raise SpecError("train.batch_size", f"this batch {shortfall}; train.accumulate splits it")
