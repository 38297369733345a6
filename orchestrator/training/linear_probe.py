"""Fits a backbone's new head to its frozen features, by regularised linear or logistic regression.

A head that already fits sends only small gradients into the backbone, so fine-tuning it afterwards
keeps what pretraining has taught (Kumar et al., 2022).
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.loader import BatchLoader
from orchestrator.data.sampling import random_bits, strata, stratified_order
from orchestrator.tasks.base import Batch
from orchestrator.training.callbacks import Callback
from orchestrator.training.checkpoints import EpochPosition
from orchestrator.training.frozen import FrozenLayers
from orchestrator.training.time_limit import TimeLimit
from orchestrator.training.trainer import Trainer

# They are tried in turn, each from the solution before it, until the validation loss rises.
_L2_PENALTIES = [10 ** (-power / 2) for power in range(1, 11)]
# For a head that is trained already, the penalty is at least this divided by the new images.
_KEPT_HEAD_PRIOR = 50
_ITERATIONS = 25
# The features are held in memory, and more images than this hardly improve a linear head.
_MOST_IMAGES = 100_000
# With fewer the model would be of no use, so these are taken even if the time is up.
_LEAST_IMAGES, _LEAST_PER_CLASS = 100, 3
# Under a time limit, this much is kept for the fit: a start, and some for each feature value.
_FIT_SECONDS, _FIT_SECONDS_PER_VALUE = 0.3, 5e-8
_SOFTENING = 0.3


@torch.no_grad()
def soften(head: nn.Module) -> None:
    """Shrink a fitted head before the backbone trains, which keeps the order of its outputs.

    Where the images are alike, the fit has large weights. They would turn the first small changes
    of the features into large errors, and much of a short run would go into undoing those.
    """
    for each in head.parameters():
        each.mul_(_SOFTENING)


@dataclass(eq=False, repr=False, kw_only=True)
class LinearProbe(Trainer):
    """A trainer whose one epoch solves for the `head`, from unaugmented features."""

    head: nn.Linear
    frozen: FrozenLayers
    train_loader: BatchLoader
    validation_loader: BatchLoader
    most_images: int | None = None
    time_limit: TimeLimit | None = None
    cache_test_features: Callable[[], None] | None = None
    """Does the slow part of the test now, and so frees the time that was kept for it.

    That time is only an estimate, and in a short run its error can exceed all the training.
    """
    keeps_head: bool = False
    """Whether the head is trained already, so that the penalty is on moving away from it."""

    @torch.no_grad()
    def _train(self, started: float, callbacks: Sequence[Callback]) -> float:
        # The validation images come first, as only the training images can give way to the time.
        loader = self.validation_loader
        features, labels = loader.take(
            loader.own_part(np.arange(len(loader.split))), self.frozen.features
        )
        held_out = Batch(features, labels, self.task.encode(labels), len(loader.split))
        batch = self._training_features(callbacks)
        self._fit(batch, held_out)
        _, loss, correct = self.task.loss(self.head(batch.images), batch, 1)
        self.loss_sum += loss
        self.correct += correct
        metrics = self.collect_metrics(batch.total)
        self.position = EpochPosition(tally=metrics, seconds=time.perf_counter() - started)
        if self.average:
            self.average.update(step=0)
        return 0.0

    def _training_features(self, callbacks: Sequence[Callback]) -> Batch:
        """Take the images in an order of which every beginning has each class in proportion."""
        loader, split = self.train_loader, self.train_loader.split
        labels = strata(split.pool.labels[split.rows])
        offsets = np.zeros(labels.max() + 1)
        order = stratified_order(labels, random_bits(len(labels), self.seed), offsets)
        order = order[: self.most_images or _MOST_IMAGES]
        parts, size = [], self.frozen.batch_size * self.context.size
        least = max(_LEAST_IMAGES, _LEAST_PER_CLASS * len(offsets))
        started = time.perf_counter()
        for first in range(0, len(order), size):
            own = loader.own_part(chunk := order[first : first + size])
            if first >= least and self.cache_test_features:
                still_needed = (time.perf_counter() - started) / first * (len(order) - first)
                if self._is_late(still_needed + self._fit_seconds()):
                    self.cache_test_features()
                    self.cache_test_features = None
            is_late = first >= least and self._is_late(self._fit_seconds())
            if is_late and not self.context.all_agree(self.frozen.has(loader, own)):
                break  # Features that are in the cache cost no time.
            parts.append(loader.take(own, self.frozen.features))
            self.images_done += len(chunk)
            for callback in callbacks:
                callback.on_step_end(self)
        features, own_labels = (torch.cat(each) for each in zip(*parts, strict=True))
        return Batch(features, own_labels, self.task.encode(own_labels), self.images_done)

    def _fit(self, batch: Batch, held_out: Batch) -> None:
        """Solve on centred features of unit size, so that one range of penalties suits any."""
        total = self.context.all_reduce
        mean = total(batch.images.sum(dim=0)) / batch.total
        features = batch.images - mean
        size = (total(features.square().sum()) / batch.total / len(mean)).sqrt().clamp(min=1e-12)
        features /= size
        start = {name: each * self.keeps_head for name, each in self.head.state_dict().items()}
        start_logits = nn.functional.linear(batch.images, **start)
        weight, bias = (torch.zeros_like(each, requires_grad=True) for each in start.values())
        best_loss, best = math.inf, dict[str, Tensor]()
        least = _KEPT_HEAD_PRIOR / batch.total if self.keeps_head else 0
        for penalty in dict.fromkeys(max(each, least) for each in _L2_PENALTIES):
            self._minimise(batch._replace(images=features), start_logits, weight, bias, penalty)
            scaled = weight / size
            solution = {
                "weight": start["weight"] + scaled,
                "bias": start["bias"] + bias - scaled @ mean,
            }
            self.head.load_state_dict(solution)
            loss = total(self.task.loss(self.head(held_out.images), held_out, 1)[0]).item()
            if best and not loss < best_loss:
                break
            best_loss, best = loss, solution
            if self._is_late(-self._fit_seconds()):
                break
        self.head.load_state_dict(best)

    def _minimise(
        self, batch: Batch, start_logits: Tensor, weight: Tensor, bias: Tensor, penalty: float
    ) -> None:
        solver = torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            solver.zero_grad()
            logits = start_logits + nn.functional.linear(batch.images, weight, bias)
            loss = self.task.loss(logits, batch, 1 / batch.total)[0]
            size = weight.square().sum() + self.keeps_head * bias.square().sum() / weight.shape[1]
            loss = loss + penalty * self.task.penalty_scale / self.context.size * size
            loss.backward()
            for each in (weight, bias):
                assert each.grad is not None
                each.grad = self.context.all_reduce(each.grad)
            return self.context.all_reduce(loss.detach())

        solver.step(objective)

    def _fit_seconds(self) -> float:
        values = self.images_done * self.head.in_features * (1 + self.head.out_features / 30)
        return _FIT_SECONDS + values * _FIT_SECONDS_PER_VALUE

    def _is_late(self, margin: float) -> bool:
        return self.time_limit is not None and self.time_limit.seconds_left() < margin
