"""Assembles a `Trainer` and all its parts from a spec."""

from torch import nn

from orchestrator.data.dataset import DataSplits
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.base import StepRunner
from orchestrator.devices.hardware import get_device
from orchestrator.errors import InputError
from orchestrator.models.build import (
    AveragingClassifier,
    build_network,
    freeze_all_but_head,
    initialise,
)
from orchestrator.models.plan import ModelPlan, plan_model
from orchestrator.models.tracing import require_reliable_predictions
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import ScheduleSpan
from orchestrator.runs.records.training import Scores
from orchestrator.spec.root import Spec
from orchestrator.spec.space import spec_at
from orchestrator.spec.train import Precision
from orchestrator.tasks import task_for_training
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.diagnosis.findings import FindingFactory
from orchestrator.training.diagnosis.monitor import Monitor
from orchestrator.training.diagnosis.probe import ActivationProbe
from orchestrator.training.distributed import DistributedContext, convert_sync_batchnorm
from orchestrator.training.evaluation import score
from orchestrator.training.optimizers import FusedOptimizer, WeightAverage
from orchestrator.training.schedules import LRSchedule
from orchestrator.training.trainer import Trainer


class TrainerFactory:
    """Builds the trainers of one run, which needs a new one whenever its settings change.

    They change when a backbone is unfrozen, and at each of the spec's `changes`.
    """

    def __init__(
        self,
        spec: Spec,
        dataset: DataSplits,
        data: DataSummary,
        context: DistributedContext,
        precision: Precision,
        span: ScheduleSpan | None = None,
    ) -> None:
        self.spec, self.data, self.context = spec, data, context
        self.device = get_device(context.device, precision)
        self.span = span or ScheduleSpan(first_epoch=1, last_epoch=spec.train.epochs)
        self.train_loader, self.validation_loader = (
            BatchLoader(split, context.device, context.rank, context.size)
            for split in (dataset.train, dataset.validation)
        )

    def build(self, start: Checkpoint | None = None) -> Trainer:
        """Return a trainer with new weights, or one that goes on from a checkpoint."""
        self.settings = self._settings(len(start.history.epochs) + 1 if start else 1)
        (spec, is_frozen), data, context = self.settings, self.data, self.context
        train, device = spec.train, self.device
        task = task_for_training(train, data)
        plan = plan_model(spec.model, data.shape, task.output_size)
        model = self._model(plan, is_new=start is None, is_frozen=is_frozen)
        scaler = PixelScaler(spec.data.scaling, data.mean, data.std, plan.pretraining)
        preparation = BatchRecipe(
            train.batch_size,
            spec.data.augment,
            scaler.to(context.device),
            device.dtype,
            task.encode,
        )

        def evaluate(network: nn.Module) -> Scores:
            batches = self.validation_loader.in_order(device.evaluation_batch_size(plan.widest))
            classifier = AveragingClassifier([(scaler, network)], spec.data.test_augment)
            return score(classifier, batches, task, context)

        lr_schedule = LRSchedule(train, self.span, len(self.train_loader.split))
        probe = ActivationProbe(model, plan, spec.seed, self.train_loader, scaler, context)
        explainer, epochs = FindingFactory(spec, plan, data), start.history.epochs if start else []
        # A CUDA graph would replay one step's choices of the user's own Python for ever.
        can_capture = context.size == 1 and not spec.model.module
        trainer = Trainer(
            context.parallelize(model, find_unused_parameters=not spec.model.layers),
            lambda epoch, skip: self.train_loader.shuffled(preparation, (spec.seed, epoch), skip),
            task,
            device,
            optimizer=FusedOptimizer(train.optimizer, model, plan.heads, device.dtype),
            lr_schedule=lr_schedule,
            evaluate=evaluate,
            config=train,
            context=context,
            callbacks=[Monitor(probe, explainer, task.baseline, lr_schedule, epochs)],
            seed=spec.seed,
            average=WeightAverage(model, decay) if (decay := train.weight_averaging) else None,
            step_runner=device.step_runner() if can_capture else StepRunner(),
            is_frozen=is_frozen,
        )
        if start:
            try:
                trainer.restore(start)
            except (RuntimeError, KeyError):
                raise InputError(
                    "the checkpoint does not fit spec.yaml; was that edited?"
                ) from None
        return trainer

    def for_next_epoch(self, trainer: Trainer) -> Trainer:
        """Return the trainer that was built last, or its successor if the settings now change."""
        is_current = self._settings(trainer.epoch) == self.settings
        return trainer if is_current else self.build(trainer.checkpoint())

    def _settings(self, epoch: int) -> tuple[Spec, bool]:
        """Return the values that hold in an epoch, and whether all but the head is frozen."""
        return spec_at(self.spec, epoch), epoch <= self.spec.model.freeze_epochs

    def _model(self, plan: ModelPlan, *, is_new: bool, is_frozen: bool) -> nn.Module:
        model = build_network(plan, self.context.device)
        if self.context.size > 1 and self.device.can_sync_batch_norm:
            model = convert_sync_batchnorm(model)
        if is_new:
            require_reliable_predictions(plan)
            initialise(model, plan, self.spec.seed)
        if is_frozen:
            freeze_all_but_head(model, plan)
        return model
