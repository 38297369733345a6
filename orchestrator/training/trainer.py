"""The one training engine. A local run, a Train worker and a Tune trial all step it."""

import time
from collections.abc import Callable, Iterator
from itertools import islice

import torch

from orchestrator.data.dataset import Dataset
from orchestrator.data.loader import Batch, BatchLoader, Preparation
from orchestrator.data.sampling import random_bits
from orchestrator.data.scaling import PixelScaler
from orchestrator.data.targets import target_table
from orchestrator.devices.global_state import seeded
from orchestrator.devices.hardware import DTYPES, exact_kernels, keep_freed_memory
from orchestrator.errors import CannotLearnError, InputError
from orchestrator.models.build import build_network
from orchestrator.models.classifier import Classifier
from orchestrator.models.initialise import initialise
from orchestrator.models.parameters import load_weights
from orchestrator.models.planning import plan_model
from orchestrator.models.traced import freeze_all_but_head, require_reliable_predictions
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.diagnosis import Finding
from orchestrator.runs.records.run import Span
from orchestrator.runs.records.training import Epoch, History, Scores
from orchestrator.spec.changes import spec_at
from orchestrator.spec.root import Spec
from orchestrator.spec.train import Precision
from orchestrator.training.averaging import WeightAverage, ramped
from orchestrator.training.checkpoints import Checkpoint, Position, Tensors, snapshot
from orchestrator.training.diagnosis.findings import Explainer
from orchestrator.training.diagnosis.monitor import Monitor
from orchestrator.training.diagnosis.probe import Probe
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.evaluation import score
from orchestrator.training.graphs import GraphedStep
from orchestrator.training.schedules import LRSchedule
from orchestrator.training.step import RunningMetrics, TrainStep
from orchestrator.training.stopping import is_done

OnStep = Callable[[int, int], None]
"""Takes the epoch, and how many of its images are done."""

_STEPS_BETWEEN_TALLIES = 100
_DROPOUT = 2


class Trainer:
    def __init__(
        self,
        spec: Spec,
        dataset: Dataset,
        data: DataSummary,
        team: DistributedContext,
        precision: Precision,
        span: Span | None = None,
        start: Checkpoint | None = None,
    ) -> None:
        keep_freed_memory()
        self.plan, self.data, self.team, self.dtype = spec, data, team, DTYPES[precision]
        self.span = span or Span(first_epoch=1, last_epoch=spec.train.epochs)
        self.train_feed = BatchLoader(dataset.train, team.device, team.rank, team.size)
        self.validation_feed = BatchLoader(dataset.validation, team.device, team.rank, team.size)
        self._assemble(start)

    def _assemble(self, start: Checkpoint | None) -> None:
        """Builds all that may differ from one epoch to the next."""
        self.history, self.position = (
            (start.history, start.position) if start else (History(), Position())
        )
        self.best_weights: Tensors = snapshot(start.best_weights) if start else {}
        self.spec, self.is_frozen = self._setting(len(self.history.epochs) + 1)
        spec, data, team, device = self.spec, self.data, self.team, self.team.device
        self.lr_schedule = LRSchedule(spec.train, self.span, len(self.train_feed.split))

        self.model_plan = plan_model(spec.model, data.shape, len(data.classes))
        self.network = team.synchronise_norms(build_network(self.model_plan, device))
        if start is None:
            require_reliable_predictions(self.model_plan)
            initialise(self.network, self.model_plan, spec.seed)
        if self.is_frozen:
            freeze_all_but_head(self.network, self.model_plan)
        self.average = WeightAverage(self.network) if spec.train.weight_averaging else None
        self.kept_network = self.average.network if self.average else self.network

        scaler = PixelScaler(spec.data.scaling, data.mean, data.std, self.model_plan.pretraining)
        targets = torch.from_numpy(target_table(spec.train, data)).to(device)
        self.preparation = Preparation(
            spec.train.batch_size, spec.data.augment, scaler.to(device), self.dtype, targets
        )
        self.classifier = Classifier([(scaler, self.kept_network)], spec.data.test_augment)

        self.step = TrainStep(self.network, self.model_plan.heads, spec, self.dtype, team)
        # A graph would freeze whatever the user's own Python decides at each step.
        is_graphed = device.type == "cuda" and team.size == 1 and not spec.model.module
        self.run_step: Callable[[Batch], None] = GraphedStep(self.step) if is_graphed else self.step
        probe = Probe(self.network, self.model_plan, spec.seed, self.train_feed, scaler, team)
        self.monitor = Monitor(
            probe, Explainer(spec, self.model_plan, data), data, self.lr_schedule
        )
        if start:
            self._load(start)

    @property
    def is_done(self) -> bool:
        return is_done(self.history, self.span, self.spec.train)

    @property
    def improved(self) -> bool:
        """Whether the last epoch is the best so far."""
        return self.history.best_epoch == len(self.history.epochs)

    def run_epoch(
        self,
        on_step: OnStep = lambda epoch, images: None,
        on_tally: Callable[[], None] = lambda: None,
    ) -> None:
        """Trains one epoch, validates, and keeps the weights if they are the best so far.

        Inside an epoch, a checkpoint can be taken only from `on_tally`.
        """
        started, number = time.perf_counter() - self.position.seconds, len(self.history.epochs) + 1
        if self._setting(number) != (self.spec, self.is_frozen):
            self._assemble(self.checkpoint())
        rates = self.lr_schedule.rates(number)
        for steps, tally in self._train(number, rates, on_step):
            self.position = Position(
                steps=steps, tally=tally, seconds=time.perf_counter() - started
            )
            if steps < len(rates):
                on_tally()
        validation = self.validate()
        self._note(self.monitor.after_validation(validation, number))
        epoch = Epoch(
            epoch=number,
            seconds=time.perf_counter() - started,
            lr=rates[-1],
            train_loss=self.position.tally.loss,
            train_accuracy=self.position.tally.accuracy,
            val_loss=validation.loss,
            val_accuracy=validation.accuracy,
            val_balanced_accuracy=validation.balanced_accuracy,
        )
        self.history = self.history.extended(epoch, validation, self.spec.train.metric)
        self.position = Position()
        if isinstance(self.run_step, GraphedStep):
            self.history = self.history.model_copy(update={"uncaptured": self.run_step.refusal})
        if self.improved:
            self.best_weights = snapshot(self.kept_network.state_dict())
        self._note(self.monitor.review(self.history, is_last=self.is_done))

    def validate(self) -> Scores:
        self.team.broadcast_buffers(self.network)
        if self.average:
            self.team.broadcast_buffers(self.average.network)
        return score(self.classifier, self.model_plan, self.validation_feed, self.team)

    def checkpoint(self) -> Checkpoint:
        is_best = self.improved and not self.average and not self.position.steps
        weights = self.best_weights if is_best else snapshot(self.network.state_dict())
        state = snapshot(self._state())
        return Checkpoint(self.history, weights, self.best_weights, state, self.position)

    def _setting(self, epoch: int) -> tuple[Spec, bool]:
        """The values that hold in an epoch, and whether all but the head is frozen."""
        return spec_at(self.plan, epoch), epoch <= self.plan.model.freeze_epochs

    def _load(self, checkpoint: Checkpoint) -> None:
        try:
            load_weights(self.network, checkpoint.weights)
            regrouped = self.step.optimizer.regrouped_state(checkpoint.optimizer)
            for name, tensor in self._state().items():
                if name not in regrouped:
                    tensor.copy_(checkpoint.optimizer[name])
        except (RuntimeError, KeyError):
            raise InputError("the checkpoint does not fit spec.yaml; was that edited?") from None
        self.monitor.take_up(self.history)

    def _state(self) -> Tensors:
        averaged = self.average.state if self.average else {}
        return self.step.state | {f"{name}.average": each for name, each in averaged.items()}

    def _train(
        self, epoch: int, rates: list[float], on_step: OnStep
    ) -> Iterator[tuple[int, RunningMetrics]]:
        """Every so many steps, yields the epoch's steps and its tally so far."""
        key, steps_before = (self.spec.seed, epoch), (epoch - 1) * len(rates)
        done, whole = self.position.steps, self.position.tally
        batches, images = self.train_feed.shuffled(self.preparation, key, skip=done), whole.images
        # A frozen backbone keeps its batch-norm statistics too.
        self.network.train(not self.is_frozen)
        while done < len(rates):
            # Dropout is seeded by the place in the run, so a checkpoint needs no generator's state.
            seeds = random_bits(done + 1, *key, _DROPOUT, self.team.rank)
            with seeded(int(seeds[done]), self.team.device), exact_kernels(tuned=True):
                for batch in islice(batches, _STEPS_BETWEEN_TALLIES):
                    self.step.optimizer.lr.fill_(rates[done])
                    self.run_step(batch)
                    done, images = done + 1, images + batch.total
                    if self.average and (decay := self.spec.train.weight_averaging):
                        self.average.update(ramped(decay, steps_before + done))
                    on_step(epoch, images)
            whole += (recent := self.step.take_tally(images - whole.images))
            self._note(self.monitor.watch(recent, epoch, steps_before + done))
            yield done, whole

    def _note(self, finding: Finding | None) -> None:
        if finding is None:
            return
        self.history = self.history.model_copy(update={"findings": [finding]})
        if finding.is_fatal:
            raise CannotLearnError(finding.headline)
