"""Data-parallel training: a worker's rank among the others, and what they exchange."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class DistributedContext:
    """One of the `size` workers that train a model together. A lone worker exchanges nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    barrier: Callable[[], None] = lambda: None
    """Waits for all workers. Unlike a collective, it never times out."""

    @property
    def is_main_process(self) -> bool:
        """Whether this is the one worker that writes to the run folder."""
        return self.rank == 0

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of every worker's values."""
        if self.size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def all_gather(self, values: Tensor) -> Tensor:
        """Join the workers' vectors, which may differ in length, by summing zero-padded copies."""
        if self.size == 1:
            return values
        own_length = values.new_zeros(self.size, dtype=torch.int64)
        own_length[self.rank] = len(values)
        lengths = self.all_reduce(own_length).tolist()
        margins = sum(lengths[: self.rank]), sum(lengths[self.rank + 1 :])
        return self.all_reduce(F.pad(values, margins))

    def all_agree(self, condition: bool) -> bool:
        """Say whether a condition holds for every worker, so that all take the same branch."""
        return not self.all_reduce(torch.tensor(int(not condition), device=self.device)).item()

    def broadcast(self, value: float) -> float:
        """Return the main worker's value, such as a time that all workers must go by."""
        if self.size == 1:
            return value
        dist.broadcast(shared := torch.tensor(value, dtype=torch.float64, device=self.device), 0)
        return float(shared)

    def parallelize(self, model: nn.Module, *, find_unused_parameters: bool) -> nn.Module:
        """Wrap the model in `DistributedDataParallel` if there are several workers."""
        if self.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, find_unused_parameters=find_unused_parameters
        )

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Copy rank 0's buffers, so that every worker evaluates the very model that is saved."""
        for buffer in model.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, src=0)


def convert_sync_batchnorm(model: nn.Module) -> nn.Module:
    """Convert the model's batch norms to `SyncBatchNorm`."""
    # timm's batch norms hold their activations, which PyTorch's converter would drop.
    timm = sys.modules.get("timm")
    owner: Any = timm.layers if timm else nn.SyncBatchNorm
    return cast("nn.Module", owner.convert_sync_batchnorm(model))
