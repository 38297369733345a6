"""The one training engine. A local run, a Train worker and a Tune trial all step it."""

import math
import time
from collections.abc import Callable

import numpy as np

from orchestrator.data.dataset import Dataset
from orchestrator.data.feed import Batch, Feed
from orchestrator.data.sampling import batch_sizes, random_bits
from orchestrator.data.scaling import PixelScaler
from orchestrator.errors import InputError, RunError
from orchestrator.models.blueprint import draw_up
from orchestrator.models.initialise import initialise
from orchestrator.models.network import build_network
from orchestrator.runs.records import DataSummary, Epoch, History, Scores, Span
from orchestrator.spec.root import Spec
from orchestrator.spec.train import Precision
from orchestrator.training.checkpoints import Checkpoint, Tensors, snapshot
from orchestrator.training.evaluation import score
from orchestrator.training.graphs import GraphedStep
from orchestrator.training.hardware import DTYPES, exact_kernels, keep_freed_memory, seeded
from orchestrator.training.schedules import rate_shares
from orchestrator.training.step import TrainStep
from orchestrator.training.stopping import is_done
from orchestrator.training.team import Team

OnStep = Callable[[int, int], None]
"""Takes the epoch, and how many of its images are done."""

_STEPS_BETWEEN_CHECKS = 100
_DROPOUT = 2


class Engine:
    def __init__(
        self,
        spec: Spec,
        dataset: Dataset,
        summary: DataSummary,
        team: Team,
        precision: Precision,
        span: Span | None = None,
    ) -> None:
        keep_freed_memory()
        self.spec, self.team, self.dtype = spec, team, DTYPES[precision]
        self.span = span or Span(first_epoch=1, last_epoch=spec.train.epochs)
        self.history = History()
        self.best_weights: Tensors = {}

        scaler = PixelScaler(spec.data.scaling, summary.mean, summary.std)
        self.train_feed, self.validation_feed = (
            Feed(split, scaler, team.device, team.rank, team.size)
            for split in (dataset.train, dataset.validation)
        )
        self.blueprint = draw_up(spec.model, summary.shape, len(summary.classes))
        self.network = team.synchronise_norms(build_network(self.blueprint, team.device))
        initialise(self.network, self.blueprint, spec.seed)
        self.step = TrainStep(self.network, spec.train, self.dtype, team)
        can_capture = team.device.type == "cuda" and team.size == 1
        self.run_step: Callable[[Batch], None] = (
            GraphedStep(self.step) if can_capture else self.step
        )

    @property
    def is_done(self) -> bool:
        return is_done(self.history, self.span, self.spec.train)

    @property
    def improved(self) -> bool:
        """Whether the last epoch is the best so far."""
        return self.history.best_epoch == len(self.history.epochs)

    def run_epoch(self, on_step: OnStep = lambda epoch, images: None) -> None:
        """Trains one epoch, validates, and keeps the weights if they are the best so far."""
        started, number = time.perf_counter(), len(self.history.epochs) + 1
        rates = self._rates(number)
        loss, accuracy = self._train(number, rates, on_step)
        validation = self.validate()
        self._require_finite(validation.loss, number)
        epoch = Epoch(
            epoch=number,
            seconds=time.perf_counter() - started,
            lr=rates[-1],
            train_loss=loss,
            train_accuracy=accuracy,
            val_loss=validation.loss,
            val_accuracy=validation.accuracy,
            val_balanced_accuracy=validation.balanced_accuracy,
        )
        self.history = self.history.extended(epoch, validation, self.spec.train.metric)
        if self.improved:
            self.best_weights = snapshot(self.network.state_dict())

    def validate(self) -> Scores:
        return score(self.network, self.blueprint, self.validation_feed, self.team)

    def checkpoint(self) -> Checkpoint:
        weights = self.best_weights if self.improved else snapshot(self.network.state_dict())
        return Checkpoint(self.history, weights, self.best_weights, snapshot(self.step.state))

    def restore(self, checkpoint: Checkpoint) -> None:
        try:
            self.network.load_state_dict(checkpoint.weights)
            for name, tensor in self.step.state.items():
                tensor.copy_(checkpoint.optimizer[name])
        except (RuntimeError, KeyError):
            raise InputError("the checkpoint does not fit spec.yaml; was that edited?") from None
        self.history, self.best_weights = checkpoint.history, snapshot(checkpoint.best_weights)

    def _rates(self, epoch: int) -> list[float]:
        train, span = self.spec.train, self.span
        steps = len(batch_sizes(len(self.train_feed.split), train.batch_size))
        total = steps * (span.last_epoch - span.first_epoch + 1)
        these = np.arange(steps) + steps * (epoch - span.first_epoch)
        rates: list[float] = (
            train.optimizer.lr * rate_shares(train.schedule, these, total)
        ).tolist()
        return rates

    def _train(self, epoch: int, rates: list[float], on_step: OnStep) -> tuple[float, float]:
        spec, step, team = self.spec, self.step, self.team
        key = (spec.seed, epoch)
        batches = self.train_feed.shuffled(
            spec.train.batch_size, spec.data.augment, self.dtype, key
        )
        self.network.train()
        step.loss_sum.zero_()
        step.correct.zero_()
        images = 0
        # Dropout is seeded by the epoch too, so a checkpoint needs no generator's state.
        dropout_seed = int(random_bits(1, *key, _DROPOUT, team.rank)[0])
        with seeded(team.device, dropout_seed), exact_kernels(tuned=True):
            for index, (batch, rate) in enumerate(zip(batches, rates, strict=True), start=1):
                step.optimizer.lr.fill_(rate)
                self.run_step(batch)
                images += batch.total
                on_step(epoch, images)
                if index % _STEPS_BETWEEN_CHECKS == 0 or index == len(rates):
                    self._require_finite(float(team.sum(step.loss_sum)), epoch)
        team.adopt_leaders_buffers(self.network)
        return float(team.sum(step.loss_sum)) / images, int(team.sum(step.correct)) / images

    def _require_finite(self, loss: float, epoch: int) -> None:
        if not math.isfinite(loss):
            raise RunError(
                f"training diverged in epoch {epoch}: the loss became {loss}. "
                f"Lower train.optimizer.lr from {self.spec.train.optimizer.lr:g}"
            )
