"""Measures how much of the difference between images survives each layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn

from orchestrator.data.loader import BatchLoader
from orchestrator.data.sampling import shuffled
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.hardware import get_device
from orchestrator.models.build import build_network, initialise
from orchestrator.models.plan import ModelPlan
from orchestrator.tasks.base import Batch, Task
from orchestrator.training.distributed import DistributedContext

FADED = 0.01
_IMAGES = 64
_MOST_VALUES = 1 << 24
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
# These are spreads of the logits. Healthy networks start above the first. Five sigmoid layers under
# SGD, which do learn in the end, dip to four times the second.
_WEAK, _FAINT = 1e-3, 1e-5
_ROUNDING = 1e-6
_GROWTH = 1.02


@dataclass(frozen=True)
class ActivationStats:
    """What the probe saw of one network. A spread is how far values vary from image to image."""

    spreads: dict[str, float]
    """The spread of the input, and then of each layer's output."""
    loss: float
    answer: int
    """The output that is highest most often, which for classes is the commonest answer."""

    @property
    def at_input(self) -> float:
        """The spread of the images."""
        return self.spreads["input"]

    @property
    def at_output(self) -> float:
        """The spread of the logits."""
        return next(reversed(self.spreads.values()))

    @property
    def is_weak(self) -> bool:
        """Whether the logits vary less than those of a healthy network."""
        return self.at_input > 0 and self.at_output < _WEAK

    @property
    def is_faint(self) -> bool:
        """Whether the logits vary too little for the network to learn."""
        return self.at_input > 0 and self.at_output < _FAINT

    @property
    def faded_at(self) -> str:
        """The first layer that keeps next to nothing of the input's spread, or else the last."""
        faded = (name for name, each in self.spreads.items() if each < FADED * self.at_input)
        return next(faded, next(reversed(self.spreads)))

    @property
    def cut_at(self) -> str | None:
        """The layer whose units are all dead or saturated, unlike a signal lost in rounding."""
        for (_, before), (name, after) in pairwise(self.spreads.items()):
            if before > after == 0 and (before > _FAINT or name.startswith("relu")):
                return name
        return None

    def has_doubled_since(self, earlier: "ActivationStats") -> bool:
        """Say whether the spread of the logits has doubled, beyond rounding."""
        return self.at_output > max(2 * earlier.at_output, _ROUNDING)

    def has_grown_since(self, earlier: "ActivationStats") -> bool:
        """Say whether it has grown, at the deepest layer where it stands clear of rounding."""
        name = [name for name, each in self.spreads.items() if each > _ROUNDING][-1]
        return self.spreads[name] > _GROWTH * earlier.spreads[name]


class ActivationProbe:
    """Sends the same few training images through a network, without changing it."""

    def __init__(
        self,
        network: nn.Module,
        model_plan: ModelPlan,
        task: Task,
        seed: int,
        loader: BatchLoader,
        scaler: PixelScaler,
        context: DistributedContext,
    ) -> None:
        self.network, self.model_plan, self.seed = network, model_plan, seed
        self.task, self.scaler, self.context = task, scaler, context
        count = min(len(loader.split), _IMAGES, max(_MOST_VALUES // model_plan.widest, 2))
        self.pixels, self.labels = loader.take(shuffled(len(loader.split), seed)[:count])

    def now(self) -> ActivationStats:
        """Measure the network as it is."""
        return self._measure(self.network)

    @cached_property
    def at_start(self) -> ActivationStats:
        """The signal of the first weights, drawn again so that a healthy run never pays for it."""
        network = build_network(self.model_plan, self.context.device)
        initialise(network, self.model_plan, self.seed)
        return self._measure(network)

    @torch.no_grad()
    def _measure(self, network: nn.Module) -> ActivationStats:
        values = self.scaler(self.pixels)
        spreads = {"input": _spread(values)}
        # A residual block is measured whole, as its shortcut carries the signal past its layers.
        with _steady(network), get_device(self.context.device).exact_kernels(autotune=False):
            for name, layer in network.named_children():
                values = layer(values)
                spreads[name] = _spread(values)
        # The values are averaged, so that all workers reach the same verdict.
        batch = Batch(values, self.labels, self.task.encode(self.labels), len(values))
        own = torch.stack([self.task.loss(values, batch, 1)[1] / batch.total, *spreads.values()])
        loss, *shared = (self.context.all_reduce(own) / self.context.size).tolist()
        answer = int(values.argmax(dim=1).mode().values)
        return ActivationStats(dict(zip(spreads, shared, strict=True)), loss, answer)


def _spread(values: Tensor) -> Tensor:
    # It is taken against the first image, so that values which never vary give exactly zero.
    return (values - values[0]).square().mean().div(2).sqrt()


@contextmanager
def _steady(network: nn.Module) -> Iterator[None]:
    """As in training, but with no dropout, and leaving batch norm's statistics as they are."""
    modes = {module: module.training for module in network.modules()}
    norms = [
        module
        for module in network.modules()
        if isinstance(module, _NORMS) and module.track_running_stats
    ]
    network.eval()
    for norm in norms:
        norm.train().track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
        for module, was_training in modes.items():
            module.training = was_training
