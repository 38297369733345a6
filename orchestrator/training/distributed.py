"""The workers that train one model together. One worker alone is a team too."""

import sys
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """The leader alone writes to the run folder."""
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def synchronise_norms(self, network: nn.Module) -> nn.Module:
        """PyTorch can share batch norm's statistics between GPUs only."""
        return (
            with_shared_norms(network) if self.size > 1 and self.device.type == "cuda" else network
        )

    def exchanging_gradients(self, network: nn.Module, *, may_skip_weights: bool) -> nn.Module:
        """In buckets, each sent while the backward pass works on the next."""
        if self.size == 1:
            return network
        return nn.parallel.DistributedDataParallel(
            network, gradient_as_bucket_view=True, find_unused_parameters=may_skip_weights
        )

    def broadcast_buffers(self, network: nn.Module) -> None:
        """So that every worker evaluates the very model that the leader saves."""
        for buffer in network.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, src=0)


def with_shared_norms(network: nn.Module) -> nn.Module:
    # timm's batch norms hold their activations, which PyTorch's converter would drop.
    timm = sys.modules.get("timm")
    owner: Any = timm.layers if timm else nn.SyncBatchNorm
    return cast("nn.Module", owner.convert_sync_batchnorm(network))
