"""One training step. It never waits for the device, so a CUDA graph can capture it whole."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.loader import Batch
from orchestrator.spec.root import Spec
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.optimizers import FusedOptimizer

_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_GROWTH = 2 ** (1 / 1000)


@dataclass(frozen=True)
class RunningMetrics:
    """Sums over some training images, on all workers."""

    images: int = 0
    loss_sum: float = 0.0
    correct: int = 0

    def __add__(self, other: "RunningMetrics") -> "RunningMetrics":
        return RunningMetrics(*map(add, astuple(self), astuple(other)))

    @property
    def loss(self) -> float:
        return self.loss_sum / self.images

    @property
    def accuracy(self) -> float:
        return self.correct / self.images


class TrainStep:
    def __init__(
        self,
        network: nn.Module,
        heads: Sequence[str],
        spec: Spec,
        dtype: torch.dtype,
        team: DistributedContext,
    ) -> None:
        self.train, self.dtype, self.team = spec.train, dtype, team
        self.parameters = list(network.parameters())
        self.network = team.exchanging_gradients(network, may_skip_weights=not spec.model.layers)
        self.optimizer = FusedOptimizer(spec.train.optimizer, network, heads, dtype)
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=team.device)
        self.correct = torch.zeros((), dtype=torch.int64, device=team.device)
        # fp16 rounds small gradients to zero unless the loss is scaled up first.
        self.scales_loss = dtype == torch.float16
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE, device=team.device)
        self.state = {**self.optimizer.state, "loss_scale": self.loss_scale}

    def __call__(self, batch: Batch) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        *early, last = batch.split(self.train.accumulate)
        for part in early:
            with getattr(self.network, "no_sync", nullcontext)():
                self._backward(*part)
        self._backward(*last)
        self._update()

    def take_tally(self, images: int) -> RunningMetrics:
        """What the steps since the last tally came to. This does wait for the device."""
        loss_sum, correct = self.team.sum(torch.stack([self.loss_sum, self.correct])).tolist()
        self.loss_sum.zero_()
        self.correct.zero_()
        return RunningMetrics(images, loss_sum, round(correct))

    def _backward(self, images: Tensor, labels: Tensor, targets: Tensor, total: int) -> None:
        is_mixed = self.dtype != torch.float32
        with torch.autocast(images.device.type, self.dtype, is_mixed, cache_enabled=False):
            logits = self.network(images)
        log_probs = F.log_softmax(logits, dim=1, dtype=torch.float32)
        likelihood = (log_probs * targets).sum()
        # Gradients are averaged over workers, so this weights every image alike, however
        # unevenly the batch was shared out.
        weight = -self.team.size / total
        (likelihood * (self.loss_scale * weight if self.scales_loss else weight)).backward()
        # The plain loss is the one recorded, so that it compares with the validation loss.
        self.loss_sum += F.nll_loss(log_probs.detach(), labels, reduction="sum")
        self.correct += (logits.argmax(dim=1) == labels).sum()

    def _update(self) -> None:
        clip_norm = self.train.clip_norm
        if clip_norm is None and not self.scales_loss:
            self.optimizer.step(divisor=None, skip=None)
            return
        # Unscaling and clipping are one division, which the optimizer's kernel does in passing.
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        divisor = self.loss_scale if self.scales_loss else torch.ones_like(norm)
        if clip_norm is not None:
            divisor = torch.maximum(divisor, norm / clip_norm)
        if not self.scales_loss:
            self.optimizer.step(divisor, skip=None)
            return
        overflowed = ~norm.isfinite()
        self.optimizer.step(divisor, skip=overflowed.float())
        self.loss_scale *= torch.where(overflowed, 0.5, _LOSS_SCALE_GROWTH)
