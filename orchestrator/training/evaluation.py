"""The evaluation loop, which validation, the test score and `evaluate` all use."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from orchestrator.data.loader import BatchLoader
from orchestrator.devices.base import Device
from orchestrator.devices.hardware import get_device
from orchestrator.models.build import AveragingModel
from orchestrator.runs.records.training import Scores
from orchestrator.tasks.base import Task
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.frozen import FrozenLayers


class MixedPrecision(nn.Module):
    """Runs a network in the precision that it trains in, for a quick validation."""

    def __init__(self, network: nn.Module, device: Device) -> None:
        super().__init__()
        self.network, self.device = network, device

    def forward(self, images: Tensor) -> Tensor:
        with self.device.autocast():
            outputs: Tensor = self.network(images)
        return outputs.float()


@torch.no_grad()
def score(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    task: Task,
    context: DistributedContext,
) -> Scores:
    """Score a model in fp32 on the images and labels of all workers, given this worker's."""
    metrics = task.metrics(context.device)
    model.eval()
    with get_device(context.device).exact_kernels(autotune=False):
        for images, labels in batches:
            metrics.update(model(images), labels)
    return metrics.compute(context.all_reduce, context.all_gather)


def score_from_features(
    network: nn.Module,
    frozen: FrozenLayers,
    loader: BatchLoader,
    task: Task,
    context: DistributedContext,
) -> Scores:
    """Score a network whose `frozen` layers run only for the images that the cache lacks."""
    model = AveragingModel([(nn.Identity(), frozen.rest_of(network))], (), task)
    return score(model, loader.in_order(frozen.batch_size, frozen.features), task, context)
