"""The worker's side of a search: it trains the trials that the controller asks for."""

import time

import torch

from orchestrator.data.dataset import counts_of
from orchestrator.data.run_images import dataset_of
from orchestrator.devices.cuda import CudaDevice
from orchestrator.devices.hardware import get_device
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.errors import CannotLearnError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import CheckpointRef
from orchestrator.search.executor import TrialRequest, TrialResult
from orchestrator.spec.root import Spec
from orchestrator.spec.space import trial_spec
from orchestrator.training.averaged_score import AveragedWeightsScore
from orchestrator.training.callbacks import Callback, Checkpointer, ProgressWriter
from orchestrator.training.checkpoints import Checkpoint, write_tensors
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory
from orchestrator.training.trainer import Trainer
from orchestrator.training.user_callbacks import NO_CALLBACKS, CallbackList
from orchestrator.training.user_hooks import UserHooks

# A kill costs a trial this much work, or one epoch.
_SECONDS_BETWEEN_SAVES = 20
_MEASURED_STEPS = 60


class TrialRunner:
    """Trains one trial after another in a worker of ours, keeping the data loaded between them."""

    trainer: Trainer

    def __init__(
        self, folder: RunFolder, context: DistributedContext, callbacks: CallbackList = NO_CALLBACKS
    ) -> None:
        self.callbacks = callbacks
        self.folder, self.context, self.manifest = folder, context, folder.manifest()
        self.dataset = dataset_of(folder)
        if auto := self.manifest.outline.auto:
            self.dataset = self.dataset.with_validation_of(auto.validation_images)
        self.request: TrialRequest | None = None
        self.progress = ProgressWriter(folder.progress_file)

    @property
    def is_broken(self) -> bool:
        """Whether the device has stopped working, as some CUDA errors stay with the process."""
        try:
            torch.ones(1, device=self.context.device).item()
        except RuntimeError:
            return True
        return False

    @keep_freed_memory()
    def step(self, request: TrialRequest) -> TrialResult:
        """Train one more epoch of a trial, which starts afresh if the request is a new one."""
        torch.set_num_threads(self._threads(request))
        is_first = request != self.request
        if is_first:
            self._start(request)
        trainer = self.trainer = self.factory.for_next_epoch(self.trainer)
        callbacks: list[Callback] = [self.progress] if self.context.is_main_process else []
        averaged = AveragedWeightsScore(trainer) if trainer.epoch in request.rungs else None
        try:
            trainer.run_epoch(*callbacks, *([averaged] if averaged else []), self.user_hooks)
        except CannotLearnError as error:
            return TrialResult(outcome="failed", history=trainer.history, error=str(error))
        pauses = len(trainer.history.epochs) == request.pause_at
        return TrialResult(
            outcome="finished" if trainer.is_done else "paused" if pauses else "running",
            history=trainer.history,
            rung_objective=averaged.objective() if averaged else None,
            saved=self._save(request, pauses, is_first) if self.context.is_main_process else None,
        )

    def close(self) -> None:
        """Wait for the last write of the progress."""
        self.progress.close()

    def _threads(self, request: TrialRequest) -> int:
        """Trials on a GPU divide its threads. On CPUs, the last trials take the idle cores too."""
        placement = self.manifest.placement
        if placement.device != "cpu":
            return max(1, int(placement.threads * request.device_fraction))
        in_use = None if placement.is_cluster else self.folder.search_state().last_slots
        threads = placement.threads * request.slots * placement.workers
        return threads // (in_use or placement.workers)

    def _start(self, request: TrialRequest) -> None:
        folder, self.request = self.folder, None
        for name in ("trainer", "factory"):
            vars(self).pop(name, None)  # Their memory is wanted for the next trial.
        # The limit makes a greedy trial fail itself, and not its neighbours.
        get_device(self.context.device).limit_memory(request.device_fraction)
        spec, data = Spec.from_document(request.spec), self.manifest.outline.data
        precision, dataset = self.manifest.placement.precision, self.dataset
        if folder.spec.data.open_folds > 1:
            dataset = dataset.for_fold(spec.data.fold or request.fold)
            data = data.model_copy(update=counts_of(dataset))
        start = Checkpoint.load(folder.trial_checkpoint(request.start)) if request.start else None
        self.factory = TrainerFactory(
            spec, dataset, data, self.context, precision, deadline=request.deadline
        )
        self.trainer = self.factory.build(start)
        self.checkpointer = Checkpointer(
            lambda epochs: folder.trial_checkpoint(CheckpointRef(trial=request.trial, epoch=epochs))
        )
        self.progress.close()
        self.progress = ProgressWriter(folder.trial(request.trial).progress_file)
        self.user_hooks = UserHooks(self.callbacks.copy(), folder, request.trial)
        self.request = request

    def _save(self, request: TrialRequest, pauses: bool, is_first: bool) -> CheckpointRef | None:
        trainer, trial_folder = self.trainer, self.folder.trial(request.trial)
        is_kept = request.fold == 1 or self.folder.spec.ensemble > 1
        if is_kept and (trainer.improved or is_first):
            # The trial's record is written later by the driver, so a kill can come between them.
            metadata = {"history": trainer.history.model_dump_json()}
            write_tensors(
                trial_folder.weights_of_fold(request.fold), trainer.best_weights, metadata
            )
        is_due = time.monotonic() > self.checkpointer.saved_at + _SECONDS_BETWEEN_SAVES
        # A population's checkpoints mark its generations, so it saves at no other time.
        is_in_population = request.pause_at and not request.rungs
        if trainer.is_done or not (pauses or (is_due and not is_in_population)):
            return None
        self.checkpointer.save(trainer)
        self.checkpointer.wait()  # The controller may hand the file to another worker at once.
        return CheckpointRef(trial=request.trial, epoch=len(trainer.history.epochs))


def measure_gpu(folder: RunFolder) -> tuple[float, int]:
    """Return the fraction of a short epoch in which the GPU works, and a trial's bytes on it."""
    unfrozen = (
        {"model.freeze_epochs": 0, "model.linear_probe": False}
        if folder.spec.model.backbone
        else {}
    )
    spec = trial_spec(folder.spec, {"train.diagnose": False, **unfrozen})
    manifest, dataset = folder.manifest(), dataset_of(folder)
    gpu = CudaDevice(torch.device("cuda:0"))
    short = dataset.shortened(_MEASURED_STEPS * spec.train.batch_size)
    context, precision = DistributedContext(gpu.torch_device), manifest.placement.precision
    try:
        trainer = TrainerFactory(spec, short, manifest.outline.data, context, precision).build()
        trainer.run_epoch()
        utilization = gpu.busy_seconds(trainer.run_epoch) / trainer.history.epochs[-1].seconds
    except Exception:
        # The first trial has these values, and will report the reason.
        return 1.0, manifest.placement.memory
    return utilization, gpu.used_bytes() + dataset.train.pool.images.nbytes
