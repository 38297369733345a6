"""The training loop. A local run, a Ray Train worker and a search's trial all run this one."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor, nn

from orchestrator.data.sampling import random_bits
from orchestrator.devices.base import Device, StepRunner
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.models.parameters import load_weights
from orchestrator.runs.records.run import ScheduleSpan
from orchestrator.runs.records.training import Epoch, History, Scores
from orchestrator.runs.statistics import standard_error
from orchestrator.spec.train import TrainSpec
from orchestrator.tasks.base import Batch, RunningMetrics, Task
from orchestrator.training.callbacks import Callback
from orchestrator.training.checkpoints import Checkpoint, EpochPosition, Snapshot, Tensors
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.optimizers import FusedOptimizer, WeightAverage
from orchestrator.training.schedules import LRSchedule

STEPS_BETWEEN_METRICS = 100
# The loader draws the order and the augmentation from the random streams 0 and 1.
_DROPOUT_STREAM = 2
_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_GROWTH = 2 ** (1 / 1000)


@dataclass(eq=False, repr=False)
class Trainer:
    """Trains a model: call `run_epoch` until `is_done`. `TrainerFactory` builds one from a spec."""

    model: nn.Module
    """Any module from images to logits. Its weights are what is validated and saved."""
    loader: Callable[[int, int], Iterable[Batch]]
    """Gives an epoch's batches, from its number and the batches to skip after a resume."""
    task: Task
    device: Device
    _: KW_ONLY
    optimizer: FusedOptimizer
    lr_schedule: LRSchedule
    evaluate: Callable[[nn.Module], Scores]
    """Scores a model on the validation data."""
    config: TrainSpec
    context: DistributedContext
    callbacks: Sequence[Callback] = ()
    seed: int = 0
    average: WeightAverage | None = None
    """If given, these averaged weights are the ones that are validated and kept."""
    step_runner: StepRunner = field(default_factory=StepRunner)
    forward: nn.Module | None = None
    """What a step calls in place of the model: its `DistributedDataParallel`, or its last layers
    if the loader gives the features of the frozen ones."""
    set_training_mode: Callable[[nn.Module], object] = nn.Module.train
    """Prepares the model for steps. It may leave frozen layers in eval mode."""
    later_work: Callable[[int], float | None] = lambda epoch: None
    """Gives the work after an epoch as a multiple of that epoch's, for the console's time left."""

    def __post_init__(self) -> None:
        self.parallel_model = self.model if self.forward is None else self.forward
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.steps_between_metrics = STEPS_BETWEEN_METRICS
        self.history, self.position = History(), EpochPosition()
        self.best_weights: Tensors = {}
        self.global_step = self.images_done = 0
        # The sums stay on the device, as reading them after each step would wait for it.
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=self.device.torch_device)
        self.correct = torch.zeros((), dtype=torch.int64, device=self.device.torch_device)
        # fp16 rounds small gradients to zero unless the loss is scaled up first.
        self.scales_loss = self.device.dtype == torch.float16
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE, device=self.device.torch_device)

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way or comes next, counted from 1."""
        return len(self.history.epochs) + 1

    @property
    def is_done(self) -> bool:
        """Whether the schedule has run out, or early stopping or a callback has ended the run."""
        return is_done(self.history, self.lr_schedule.span, self.config)

    @property
    def improved(self) -> bool:
        """Whether the last epoch is the best so far."""
        return self.history.best_epoch == len(self.history.epochs)

    @keep_freed_memory()
    def run_epoch(self, *extra_callbacks: Callback) -> None:
        """Train one epoch, validate, and keep the weights if they are the best so far."""
        callbacks = [*self.callbacks, *extra_callbacks]
        started, schedule = time.perf_counter() - self.position.seconds, self.lr_schedule
        for callback in callbacks:
            callback.on_epoch_start(self)
        last_lr = self._train(started, callbacks)

        kept_model = self.average.model if self.average else self.model
        if self.average:
            self.context.broadcast_buffers(self.model)
        validation = self.validate(kept_model)
        for callback in callbacks:
            callback.on_validation_end(self, validation)

        epoch = Epoch(
            epoch=self.epoch,
            seconds=time.perf_counter() - started,
            lr=last_lr,
            train_loss=self.position.tally.loss,
            train_accuracy=self.position.tally.accuracy if self.task.has_accuracy else None,
            val_loss=validation.loss,
            val_accuracy=validation.accuracy,
            val_balanced_accuracy=validation.balanced_accuracy,
            val_metrics=validation.metrics,
            val_standard_error=standard_error(validation, self.config.chosen_metric),
            images=self.position.tally.images,
        )
        history = self.history.extended(epoch, validation, self.config.chosen_metric)
        facts = {
            "uncaptured": self.step_runner.fallback_reason,
            "ended_at_step": schedule.total if schedule.is_cut_short_by(self.epoch) else None,
        }
        self.history = history.model_copy(update=facts)
        self.position = EpochPosition()
        if self.improved:
            self.best_weights = Snapshot(kept_model.state_dict(), self.device)
        for callback in callbacks:
            callback.on_epoch_end(self)

    def _train(self, started: float, callbacks: Sequence[Callback]) -> float:
        """Take the steps that are left of the epoch, and return the last one's learning rate."""
        schedule, step, metrics = self.lr_schedule, self.position.steps, self.position.tally
        self.global_step = (self.epoch - 1) * schedule.steps_per_epoch + step
        self.images_done, batches = metrics.images, iter(self.loader(self.epoch, step))
        self.set_training_mode(self.model)
        # A smaller batch under `changes` counts the earlier epochs as more steps than they were.
        schedule.total, lr = max(schedule.total, schedule.steps_before(self.epoch) + 1), 0.0
        while lrs := schedule.lrs(self.epoch, step, self.steps_between_metrics):
            # A checkpoint can come only between these blocks of steps. Each block is seeded by its
            # first step's number, so that a checkpoint needs no generator's state.
            seeds = random_bits(step + 1, self.seed, self.epoch, _DROPOUT_STREAM, self.context.rank)
            with self.device.seeded(int(seeds[step])), self.device.exact_kernels(autotune=True):
                for lr, batch in zip(lrs, batches, strict=False):
                    self.optimizer.lr.fill_(lr)
                    self.step_runner(self.train_step, batch, self.step_state)
                    step += 1
                    self.global_step += 1
                    self.images_done += batch.total
                    if self.average:
                        self.average.update(self.global_step)
                    for callback in callbacks:
                        callback.on_step_end(self)
            if step == self.position.steps:  # The loader has run out of batches.
                wanted = schedule.steps_per_epoch
                raise ValueError(f"the loader gave {step} batches, and the schedule has {wanted}")
            recent = self.collect_metrics(self.images_done - metrics.images)
            metrics += recent
            self.position = EpochPosition(
                steps=step, tally=metrics, seconds=time.perf_counter() - started
            )
            for callback in callbacks:
                callback.on_metrics(self, recent)
        return lr

    def train_step(self, batch: Batch) -> None:
        """Make one update. It never waits for the device, so a CUDA graph can capture it whole."""
        for parameter in self.parameters:
            parameter.grad = None
        *micro_batches, last = batch.split(self.config.accumulate)
        for micro_batch in micro_batches:
            with getattr(self.parallel_model, "no_sync", nullcontext)():
                self._forward_backward(micro_batch)
        self._forward_backward(last)
        self._optimizer_step()

    def step_state(self) -> list[Tensor]:
        """List every tensor that `train_step` changes in place."""
        own = self.loss_sum, self.correct, self.loss_scale
        return [*self.parameters, *self.model.buffers(), *self.optimizer.state.values(), *own]

    def _forward_backward(self, batch: Batch) -> None:
        with self.device.autocast():
            logits = self.parallel_model(batch.images)
        # Gradients are averaged over workers, so this weights every image alike, however
        # unevenly the batch was divided.
        weight = self.context.size / batch.total
        scale = self.loss_scale * weight if self.scales_loss else weight
        loss, recorded_loss, correct = self.task.loss(logits, batch, scale)
        loss.backward()
        self.loss_sum += recorded_loss
        self.correct += correct

    def _optimizer_step(self) -> None:
        clip_norm = self.config.clip_norm
        if clip_norm is None and not self.scales_loss:
            self.optimizer.step()
            return
        # Unscaling and clipping are one division, which the optimizer's kernel does in passing.
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        grad_scale = self.loss_scale if self.scales_loss else torch.ones_like(norm)
        if clip_norm is not None:
            grad_scale = torch.maximum(grad_scale, norm / clip_norm)
        if not self.scales_loss:
            self.optimizer.step(grad_scale)
            return
        overflowed = ~norm.isfinite()
        self.optimizer.step(grad_scale, found_inf=overflowed.float())
        self.loss_scale *= torch.where(overflowed, 0.5, _LOSS_SCALE_GROWTH)

    def collect_metrics(self, images: int) -> RunningMetrics:
        """Return all workers' metrics since the last call, which waits for the device."""
        sums = torch.stack([self.loss_sum, self.correct])
        loss_sum, correct = self.context.all_reduce(sums).tolist()
        self.loss_sum.zero_()
        self.correct.zero_()
        return RunningMetrics(images, loss_sum, round(correct))

    def validate(self, model: nn.Module) -> Scores:
        """Score the model, or an average of its weights, together with the other workers."""
        self.context.broadcast_buffers(model)
        return self.evaluate(model)

    def checkpoint(self) -> Checkpoint:
        """Copy the state of training. Inside an epoch, only `Callback.on_metrics` may call this."""
        is_saved_as_best = self.improved and not self.average and not self.position.steps
        weights = (
            self.best_weights
            if is_saved_as_best
            else Snapshot(self.model.state_dict(), self.device)
        )
        state = Snapshot(self._state(), self.device)
        return Checkpoint(self.history, weights, self.best_weights, state, self.position)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint, exactly as if training had not stopped."""
        self.history, self.position = checkpoint.history, checkpoint.position
        self.best_weights = Snapshot(checkpoint.best_weights, self.device)
        load_weights(self.model, checkpoint.weights)
        new = self.optimizer.new_state(checkpoint.optimizer)
        for name, tensor in self._state().items():
            if name not in new:
                tensor.copy_(checkpoint.optimizer[name])

    def _state(self) -> Tensors:
        averaged = self.average.state if self.average else {}
        state = {**self.optimizer.state, "loss_scale": self.loss_scale}
        return state | {f"{name}.average": each for name, each in averaged.items()}


def is_done(history: History, span: ScheduleSpan, train: TrainSpec) -> bool:
    """Say whether a run has reached the end of its span, has run out of patience or was stopped."""
    if len(history.epochs) >= span.last_epoch:
        return True
    if history.ended_at_step is not None or history.stopped_by:
        return True
    if train.early_stopping is None:
        return False
    # An extended run has a new schedule, whose rising lr sets the score back, so patience restarts.
    to_beat, waited = -math.inf, 0
    for epoch in history.epochs[span.first_epoch - 1 :]:
        waited += 1
        objective = epoch.objective(train.chosen_metric)
        if objective > to_beat + train.early_stopping.min_delta:
            to_beat, waited = objective, 0
    return waited >= train.early_stopping.patience
