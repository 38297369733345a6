"""Assembles a `Trainer` and all its parts from a spec."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import nn

from orchestrator.data.dataset import DataSplits
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.base import StepRunner
from orchestrator.devices.hardware import get_device
from orchestrator.errors import InputError
from orchestrator.models.backbones import preload_backbone
from orchestrator.models.blocks import freeze, set_training_mode
from orchestrator.models.build import (
    AveragingModel,
    build_network,
    initialise,
)
from orchestrator.models.fusion import fuse_layers
from orchestrator.models.parameters import has_unused_parameters
from orchestrator.models.plan import plan_model
from orchestrator.models.tracing import require_reliable_predictions
from orchestrator.runs.earlier import earlier_card
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Deadline, ScheduleSpan
from orchestrator.runs.records.training import Scores
from orchestrator.spec.root import Spec
from orchestrator.spec.space import spec_at
from orchestrator.spec.train import Precision, TrainSpec
from orchestrator.tasks import task_for_training
from orchestrator.tasks.base import Task
from orchestrator.training.callbacks import Callback, ResidentData
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.compilation import CompilableNetwork, CompileLongRuns
from orchestrator.training.diagnosis.findings import FindingFactory
from orchestrator.training.diagnosis.monitor import Monitor
from orchestrator.training.diagnosis.probe import ActivationProbe
from orchestrator.training.distributed import DistributedContext, convert_sync_batchnorm
from orchestrator.training.earlier_run import load_earlier_weights
from orchestrator.training.evaluation import MixedPrecision, score, score_from_features
from orchestrator.training.frozen import FrozenLayers
from orchestrator.training.linear_probe import LinearProbe, soften
from orchestrator.training.optimizers import FusedOptimizer, WeightAverage
from orchestrator.training.plan import (
    FAMILIAR_IMAGES,
    LEAST_IMAGES_FOR_BATCH_NORM,
    forward_passes,
    images_per_pass,
    later_work,
)
from orchestrator.training.schedules import LRSchedule
from orchestrator.training.time_limit import TimeLimit
from orchestrator.training.trainer import Trainer


class TrainerFactory:
    """Builds the trainers of one run, which needs a new one whenever its settings change.

    They change after a linear probe, when a backbone is unfrozen, and at each of the spec's
    `changes`. With a `deadline`, training leaves the time to store and test the model by then.
    """

    def __init__(
        self,
        spec: Spec,
        dataset: DataSplits,
        data: DataSummary,
        context: DistributedContext,
        precision: Precision,
        span: ScheduleSpan | None = None,
        deadline: Deadline | None = None,
    ) -> None:
        self.spec, self.dataset, self.data, self.context = spec, dataset, data, context
        self.device = get_device(context.device, precision)
        self.span = span or ScheduleSpan(first_epoch=1, last_epoch=spec.train.epochs)
        self.train_loader, self.validation_loader = (
            BatchLoader(split, context.device, context.rank, context.size)
            for split in (dataset.train, dataset.validation)
        )
        self.frozen: FrozenLayers | None = None
        """The layers whose outputs the latest trainer takes from the cache."""
        self.time_limit = TimeLimit(deadline, context) if deadline else None

    def build(self, start: Checkpoint | None = None) -> Trainer:
        """Return a trainer with new weights, or one that goes on from a checkpoint."""
        epoch = len(start.history.epochs) + 1 if start else 1
        self.settings = spec, blocks, is_probe = self._settings(epoch)
        train, data, context, device = spec.train, self.data, self.context, self.device
        resident_data = ResidentData(self.train_loader, self.validation_loader)
        task = task_for_training(train, data)
        # While this is held, planning and the first weights share one construction of it.
        _backbone = None if start else preload_backbone(spec.model, task.output_size, spec.seed)
        plan = self.plan = plan_model(spec.model, data.shape, task.output_size)
        model = self._model(train, blocks, is_new=start is None)
        context.barrier()  # Another worker may still be downloading the data or the weights.
        scaler = PixelScaler(spec.data.scaling, data.mean, data.std, plan.pretraining)
        self.scaler = scaler.to(context.device)
        frozen = self.frozen = self._frozen_layers(model, spec, blocks, is_probe)
        preparation = BatchRecipe(
            train.batch_size,
            spec.data.augment,
            scaler,
            device.dtype,
            task.encode,
            features=frozen.features if frozen else None,
            is_made_square=bool(spec.model.backbone),
        )

        def evaluate(network: nn.Module) -> Scores:
            loader, views = self.validation_loader, spec.data.test_augment
            if frozen and not views:
                return score_from_features(network, frozen, loader, task, context)
            if not device.has_exact_validation:
                network = MixedPrecision(network, device)
            batches = loader.in_order(device.evaluation_batch_size(plan.widest))
            return score(AveragingModel([(scaler, network)], views, task), batches, task, context)

        lr_schedule = LRSchedule(train, self._scheduled_span(), len(self.train_loader.split))
        probe = ActivationProbe(model, plan, task, spec.seed, self.train_loader, scaler, context)
        explainer, epochs = FindingFactory(spec, plan, data), start.history.epochs if start else []
        if self.time_limit:
            self._prepare_time_limit(self.time_limit, model, task, epoch)
        monitor = Monitor(probe, explainer, task.baseline, lr_schedule, epochs)
        # A CUDA graph would replay one step's choices of the user's own Python for ever.
        can_capture = context.size == 1 and not spec.model.module
        forward = frozen.rest_of(model) if frozen else model
        if blocks is None:
            forward = fuse_layers(model, plan, device, self._fewest_images(train))
        callbacks: list[Callback | None] = [self.time_limit, frozen or resident_data, monitor]
        # A compiled SyncBatchNorm would be cut into as many graphs as it has layers.
        if spec.model.backbone and device.compiles_backbones and not self._syncs_norms(train):
            forward = CompilableNetwork(forward)
            callbacks.append(CompileLongRuns(forward, self.time_limit))
        trainer = (self._linear_probe(model) if is_probe else Trainer)(
            model,
            lambda epoch, skip: self.train_loader.shuffled(preparation, (spec.seed, epoch), skip),
            task,
            device,
            forward=context.parallelize(
                forward, find_unused_parameters=self._may_skip_weights(model)
            ),
            optimizer=FusedOptimizer(
                train.optimizer, model, plan.heads, device.dtype, train.layer_decay
            ),
            lr_schedule=lr_schedule,
            evaluate=evaluate,
            config=train,
            context=context,
            callbacks=list(filter(None, callbacks)),
            seed=spec.seed,
            average=WeightAverage(model, decay) if (decay := train.weight_averaging) else None,
            step_runner=device.step_runner() if can_capture else StepRunner(),
            set_training_mode=partial(
                set_training_mode,
                trainable_blocks=blocks,
                frozen_norms=spec.model.freeze_batch_norm,
            ),
            later_work=lambda epoch: later_work(spec, plan, epoch, lr_schedule.epochs),
        )
        if start:
            self._restore(trainer, start)
        return trainer

    def for_next_epoch(self, trainer: Trainer) -> Trainer:
        """Return the trainer that was built last, or its successor if the settings now change."""
        is_current = self._settings(trainer.epoch) == self.settings
        return trainer if is_current else self.build(trainer.checkpoint())

    def _settings(self, epoch: int) -> tuple[Spec, int | None, bool]:
        """Return an epoch's values, the blocks that it trains, and whether it is a linear probe."""
        model = self.spec.model
        is_probe = bool(model.linear_probe) and epoch == 1
        return spec_at(self.spec, epoch), model.blocks_trained(epoch), is_probe

    def _restore(self, trainer: Trainer, start: Checkpoint) -> None:
        try:
            trainer.restore(start)
        except (RuntimeError, KeyError):
            raise InputError("the checkpoint does not fit spec.yaml; was that edited?") from None
        if trainer.epoch == self.span.first_epoch:  # The run was extended, so its schedule is new.
            unended = {"ended_at_step": None, "stopped_by": None}
            trainer.history = trainer.history.model_copy(update=unended)
        model = self.spec.model
        is_unfreezing = trainer.epoch == model.head_epochs + 1 and model.trainable_blocks != 0
        if model.linear_probe and is_unfreezing and not start.position.steps:
            soften(trainer.model.get_submodule(self.plan.heads[0]))

    def _fewest_images(self, train: TrainSpec) -> int:
        """Count the images that this worker trains on, however early its settings end the run."""
        epochs = 0 if self.time_limit else self.span.last_epoch - self.span.first_epoch + 1
        if train.early_stopping:
            epochs = min(epochs, train.early_stopping.patience + 1)
        return epochs * len(self.train_loader.split) // self.context.size

    def _syncs_norms(self, train: TrainSpec) -> bool:
        """Batch norm waits for all GPUs in every layer, which pays only if each has few images."""
        own_images = images_per_pass(train, len(self.train_loader.split), self.context.size)
        is_shared = self.context.size > 1 and self.device.can_sync_batch_norm
        return is_shared and own_images < LEAST_IMAGES_FOR_BATCH_NORM

    def _may_skip_weights(self, model: nn.Module) -> bool:
        """DDP looks for such weights in every step, which is slow. A user's module may branch."""
        if self.context.size == 1 or not self.spec.model.backbone:
            return bool(self.spec.model.module)
        return has_unused_parameters(model, self.scaler(self.train_loader.take(np.arange(1))[0]))

    def _model(self, train: TrainSpec, blocks: int | None, *, is_new: bool) -> nn.Module:
        model = build_network(self.plan, self.context.device)
        if self._syncs_norms(train):
            model = convert_sync_batchnorm(model)
        if is_new:
            require_reliable_predictions(self.plan)
            initialise(model, self.plan, self.spec.seed)
            if self.spec.model.from_run:
                load_earlier_weights(model, self.plan, self.data)
        if blocks is not None:
            freeze(model, self.plan.heads, blocks)
        return model

    def _frozen_layers(
        self, model: nn.Module, spec: Spec, blocks: int | None, is_probe: bool
    ) -> FrozenLayers | None:
        """Return the layers whose outputs can be cached, which random augmentation rules out."""
        if blocks is None or (spec.data.augment and not is_probe):
            return None
        parts = model, self.plan, self.scaler, self.device, self.dataset.decoded
        loaders = self.train_loader, self.validation_loader

        def cached_before(blocks: int) -> FrozenLayers | None:
            if (frozen := FrozenLayers.before(blocks, *parts)) is None:
                return None
            return frozen if self.context.all_agree(frozen.fits_in_cache(loaders)) else None

        frozen = FrozenLayers.before(0, *parts) if is_probe else cached_before(blocks)
        if frozen and not blocks and spec.model.trainable_blocks and not spec.data.augment:
            # Later epochs will cut the network earlier, so this pass fills their cache too.
            frozen.earlier = cached_before(spec.model.trainable_blocks)
        return frozen

    def _scheduled_span(self) -> ScheduleSpan:
        """A linear probe takes no steps, so the schedule begins after it."""
        first = max(self.span.first_epoch, 1 + bool(self.spec.model.linear_probe))
        return self.span.model_copy(update={"first_epoch": first})

    def _linear_probe(self, model: nn.Module) -> Callable[..., Trainer]:
        assert self.frozen  # Planning has refused a network that cannot be cut at its head.
        spec = self.spec.model
        images = spec.linear_probe
        is_final = self.time_limit and self.time_limit.deadline.is_final
        is_only_head = self.span.last_epoch == 1 and not self.spec.data.test_augment
        is_tested = is_final and is_only_head and self.spec.data.test and len(self.dataset.test)
        return partial(
            LinearProbe,
            head=cast("nn.Linear", model.get_submodule(self.plan.heads[0])),
            frozen=self.frozen,
            train_loader=self.train_loader,
            validation_loader=self.validation_loader,
            most_images=None if images is True else images,
            time_limit=self.time_limit,
            cache_test_features=partial(self._cache_test_features, model) if is_tested else None,
            keeps_head=bool(spec.from_run) and earlier_card(spec).task == self.data.task,
        )

    def _cache_test_features(self, model: nn.Module) -> None:
        """Run the frozen layers on the test images in fp32, as the test does. No label is read."""
        exact, test = get_device(self.context.device), self.dataset.test
        parts = model, self.plan, self.scaler, exact, self.dataset.decoded
        writer, reader = (FrozenLayers.before(0, *parts) for _ in range(2))
        loader, positions = BatchLoader(test, self.context.device), np.arange(len(test))
        if not (writer and reader and self.time_limit):
            return
        # One image shows whether the cache keeps features. If not, the test would repeat the work.
        writer.features(loader, positions[:1])
        writer.save()
        loaders = self.train_loader, self.validation_loader, loader
        if reader.has(loader, positions[:1]) and writer.fits_in_cache(loaders):
            writer.features(loader, positions)
            writer.save()
            self.time_limit.release(len(test))

    def _prepare_time_limit(
        self, time_limit: TimeLimit, model: nn.Module, task: Task, epoch: int
    ) -> None:
        """Tell it what scoring costs, and what the steps and validations of the last epoch will."""
        spec, loader = self.settings[0], self.train_loader
        last_epoch = max(self.span.last_epoch, epoch)
        training, validation = forward_passes(spec, self.plan, last_epoch)
        # The model is calibrated on one more validation, which for a head comes from the cache.
        is_cached = spec.model.blocks_trained(last_epoch) == 0 and not spec.data.test_augment
        calibrated_on = max(len(self.validation_loader.split), FAMILIAR_IMAGES)
        scored = AveragingModel([(self.scaler, model)], spec.data.test_augment, task).eval()
        with torch.no_grad(), self.device.exact_kernels(autotune=False):
            time_limit.keep_time_for_scoring(
                lambda images: scored(loader.take(np.arange(images))[0]).sum().item(),
                min(self.device.evaluation_batch_size(self.plan.widest), len(loader.split)),
                self.plan.parameters,
                passes=0 if is_cached else validation * calibrated_on,
            )
        time_limit.expect(
            passes_per_step=training * spec.train.batch_size,
            passes_per_validation=validation * len(self.validation_loader.split),
            is_final=self._settings(epoch)[1:] == self._settings(last_epoch)[1:],
        )
