"""The one training engine. A local run, a Train worker and a Tune trial all step it."""

import time
from collections.abc import Callable

import torch

from orchestrator.data.dataset import Dataset
from orchestrator.data.feed import Batch, Feed, Preparation
from orchestrator.data.sampling import random_bits
from orchestrator.data.scaling import PixelScaler
from orchestrator.data.targets import target_table
from orchestrator.errors import CannotLearnError, InputError
from orchestrator.models.blueprint import draw_up
from orchestrator.models.classifier import Classifier
from orchestrator.models.initialise import initialise
from orchestrator.models.network import build_network
from orchestrator.runs.records import DataSummary, Epoch, Finding, History, Scores, Span
from orchestrator.spec.changes import spec_at
from orchestrator.spec.root import Spec
from orchestrator.spec.train import Precision
from orchestrator.training.averaging import WeightAverage, ramped
from orchestrator.training.checkpoints import Checkpoint, Tensors, snapshot
from orchestrator.training.evaluation import score
from orchestrator.training.findings import Explainer
from orchestrator.training.graphs import GraphedStep
from orchestrator.training.hardware import DTYPES, exact_kernels, keep_freed_memory, seeded
from orchestrator.training.health import Monitor
from orchestrator.training.schedules import Timetable
from orchestrator.training.signal import Probe
from orchestrator.training.step import Tally, TrainStep
from orchestrator.training.stopping import is_done
from orchestrator.training.team import Team

OnStep = Callable[[int, int], None]
"""Takes the epoch, and how many of its images are done."""

_STEPS_BETWEEN_TALLIES = 100
_DROPOUT = 2


class Engine:
    def __init__(
        self,
        spec: Spec,
        dataset: Dataset,
        data: DataSummary,
        team: Team,
        precision: Precision,
        span: Span | None = None,
    ) -> None:
        keep_freed_memory()
        self.plan, self.data, self.team, self.dtype = spec, data, team, DTYPES[precision]
        self.span = span or Span(first_epoch=1, last_epoch=spec.train.epochs)
        self.history = History()
        self.best_weights: Tensors = {}
        self.train_feed = Feed(dataset.train, team.device, team.rank, team.size)
        self.validation_feed = Feed(dataset.validation, team.device, team.rank, team.size)
        self._assemble(spec)

    def _assemble(self, spec: Spec) -> None:
        """Builds all that depends on values which `changes` may set anew."""
        train, data, team, dtype = spec.train, self.data, self.team, self.dtype
        self.spec, device = spec, team.device
        self.timetable = Timetable(train, self.span, len(self.train_feed.split))
        scaler = PixelScaler(spec.data.scaling, data.mean, data.std).to(device)
        targets = torch.from_numpy(target_table(train, data)).to(device)
        self.preparation = Preparation(train.batch_size, spec.data.augment, scaler, dtype, targets)

        self.blueprint = draw_up(spec.model, data.shape, len(data.classes))
        self.network = team.synchronise_norms(build_network(self.blueprint, device))
        initialise(self.network, self.blueprint, spec.seed)
        self.average = WeightAverage(self.network) if train.weight_averaging else None
        self.kept_network = self.average.network if self.average else self.network
        self.classifier = Classifier([(scaler, self.kept_network)], spec.data.test_augment)

        self.step = TrainStep(self.network, train, dtype, team)
        is_graphed = device.type == "cuda" and team.size == 1
        self.run_step: Callable[[Batch], None] = GraphedStep(self.step) if is_graphed else self.step
        probe = Probe(self.network, self.blueprint, spec.seed, self.train_feed, scaler, team)
        self.monitor = Monitor(probe, Explainer(spec, self.blueprint, data), data, self.timetable)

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
        if self.plan.changes and (spec := spec_at(self.plan, number)) != self.spec:
            checkpoint = self.checkpoint()
            self._assemble(spec)
            self.restore(checkpoint)
        rates = self.timetable.rates(number)
        tally = self._train(number, rates, on_step)
        validation = self.validate()
        self._note(self.monitor.after_validation(validation, number))
        epoch = Epoch(
            epoch=number,
            seconds=time.perf_counter() - started,
            lr=rates[-1],
            train_loss=tally.loss,
            train_accuracy=tally.accuracy,
            val_loss=validation.loss,
            val_accuracy=validation.accuracy,
            val_balanced_accuracy=validation.balanced_accuracy,
        )
        self.history = self.history.extended(epoch, validation, self.spec.train.metric)
        if isinstance(self.run_step, GraphedStep):
            self.history = self.history.model_copy(update={"uncaptured": self.run_step.refusal})
        if self.improved:
            self.best_weights = snapshot(self.kept_network.state_dict())
        self._note(self.monitor.review(self.history, is_last=self.is_done))

    def validate(self) -> Scores:
        self.team.adopt_leaders_buffers(self.network)
        if self.average:
            self.team.adopt_leaders_buffers(self.average.network)
        return score(self.classifier, self.blueprint, self.validation_feed, self.team)

    def checkpoint(self) -> Checkpoint:
        is_best = self.improved and not self.average
        weights = self.best_weights if is_best else snapshot(self.network.state_dict())
        return Checkpoint(self.history, weights, self.best_weights, snapshot(self._state()))

    def restore(self, checkpoint: Checkpoint) -> None:
        try:
            self.network.load_state_dict(checkpoint.weights)
            for name, tensor in self._state().items():
                tensor.copy_(checkpoint.optimizer[name])
        except (RuntimeError, KeyError):
            raise InputError("the checkpoint does not fit spec.yaml; was that edited?") from None
        self.history, self.best_weights = checkpoint.history, snapshot(checkpoint.best_weights)
        self.monitor.take_up(self.history)

    def _state(self) -> Tensors:
        averaged = self.average.state if self.average else {}
        return self.step.state | {f"{name}.average": each for name, each in averaged.items()}

    def _train(self, epoch: int, rates: list[float], on_step: OnStep) -> Tally:
        key, steps_before = (self.spec.seed, epoch), (epoch - 1) * len(rates)
        batches = self.train_feed.shuffled(self.preparation, key)
        self.network.train()
        whole, images = Tally(), 0
        # Dropout is seeded by the epoch too, so a checkpoint needs no generator's state.
        dropout_seed = int(random_bits(1, *key, _DROPOUT, self.team.rank)[0])
        with seeded(self.team.device, dropout_seed), exact_kernels(tuned=True):
            for done, (batch, rate) in enumerate(zip(batches, rates, strict=True), start=1):
                self.step.optimizer.lr.fill_(rate)
                self.run_step(batch)
                if self.average and (decay := self.spec.train.weight_averaging):
                    self.average.update(ramped(decay, steps_before + done))
                images += batch.total
                on_step(epoch, images)
                if done % _STEPS_BETWEEN_TALLIES == 0 or done == len(rates):
                    whole += (recent := self.step.take_tally(images - whole.images))
                    self._note(self.monitor.watch(recent, epoch, steps_before + done))
        return whole

    def _note(self, finding: Finding | None) -> None:
        if finding is None:
            return
        self.history = self.history.model_copy(update={"findings": [finding]})
        if finding.is_fatal:
            raise CannotLearnError(finding.headline)
