"""Trains the trials that one worker, or one team of workers, is ordered to."""

import gc
import time

import torch
from torch.profiler import ProfilerActivity, profile

from orchestrator.data.run_images import dataset_of
from orchestrator.errors import CannotLearnError
from orchestrator.loggers.run_folder import ProgressWriter
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Saved
from orchestrator.search.messages import TrialRequest, TrialResult
from orchestrator.spec.root import Spec
from orchestrator.spec.space import trial_spec
from orchestrator.training.averaged_score import AveragedWeightsScore
from orchestrator.training.checkpoints import Checkpoint, write_tensors
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.trainer import Trainer

# A kill costs a trial this much work, or one epoch.
_SECONDS_BETWEEN_SAVES = 20
_PROBE_STEPS = 60


class TrialRunner:
    def __init__(self, folder: RunFolder, team: DistributedContext) -> None:
        self.folder, self.team, self.manifest = folder, team, folder.manifest()
        self.dataset = dataset_of(folder)
        self.order: TrialRequest | None = None
        self.progress = ProgressWriter(folder.progress_file)

    @property
    def is_broken(self) -> bool:
        """Some CUDA errors stay with the process."""
        try:
            torch.ones(1, device=self.team.device).item()
        except RuntimeError:
            return True
        return False

    def step(self, order: TrialRequest) -> TrialResult:
        torch.set_num_threads(self._threads(order))
        is_first = order != self.order
        if is_first:
            self._take_up(order)
        trainer = self.trainer
        outlook = (
            AveragedWeightsScore(trainer)
            if len(trainer.history.epochs) + 1 in order.rungs
            else None
        )

        def on_step(epoch: int, images: int) -> None:
            if outlook:
                outlook.observe(images)
            if self.team.is_main_process:
                self.progress(epoch, images)

        try:
            trainer.run_epoch(on_step)
        except CannotLearnError as error:
            return TrialResult(outcome="failed", history=trainer.history, error=str(error))
        objective = outlook.objective() if outlook else None
        pauses = len(trainer.history.epochs) == order.pause_at
        saved = self._save(order, pauses, is_first) if self.team.is_main_process else None
        outcome = "finished" if trainer.is_done else "paused" if pauses else "going"
        report = {
            "outcome": outcome,
            "history": trainer.history,
            "outlook": objective,
            "saved": saved,
        }
        return TrialResult.model_validate(report)

    def _threads(self, order: TrialRequest) -> int:
        """A GPU's slots share its threads. A machine's have their own, and the last take all."""
        placement = self.manifest.placement
        if placement.device == "cuda":
            return max(1, int(placement.threads * order.device_share))
        in_use = None if placement.is_cluster else self.folder.search_state().last_slots
        return placement.threads * order.slots * placement.workers // (in_use or placement.workers)

    def _take_up(self, order: TrialRequest) -> None:
        placement = self.manifest.placement
        self.order = None
        vars(self).pop("trainer", None)  # Its memory is wanted for the next one.
        if self.team.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            # So that a greedy trial fails itself, and not its neighbours.
            torch.cuda.set_per_process_memory_fraction(order.device_share, self.team.device)
        spec, data = Spec.from_document(order.spec), self.manifest.outline.data
        start = Checkpoint.load(self.folder.trial_checkpoint(order.start)) if order.start else None
        self.trainer = Trainer(
            spec, self.dataset, data, self.team, placement.precision, start=start
        )
        self.progress.close()
        self.progress = ProgressWriter(self.folder.trial(order.trial).progress_file)
        self.order, self.saved_at = order, time.monotonic()

    def _save(self, order: TrialRequest, pauses: bool, is_first: bool) -> Saved | None:
        trainer, trial_folder = self.trainer, self.folder.trial(order.trial)
        if trainer.improved or is_first:
            # The trial's record is written later by the driver, so a kill can come between them.
            metadata = {"history": trainer.history.model_dump_json()}
            write_tensors(trial_folder.weights_file, trainer.best_weights, metadata)
        is_due = not order.pause_at and time.monotonic() > self.saved_at + _SECONDS_BETWEEN_SAVES
        if trainer.is_done or not (pauses or is_due):
            return None
        saved = Saved(trial=order.trial, epoch=len(trainer.history.epochs))
        trainer.checkpoint().save(self.folder.trial_checkpoint(saved))
        self.saved_at = time.monotonic()
        return saved


def measure_gpu(folder: RunFolder) -> tuple[float, int]:
    """The share of a short epoch in which the GPU works, and the bytes that a trial takes."""
    thawed = {"model.freeze_epochs": 0} if folder.spec.model.backbone else {}
    manifest, spec = folder.manifest(), trial_spec(folder.spec, {"train.diagnose": False, **thawed})
    dataset, team = dataset_of(folder), DistributedContext(torch.device("cuda:0"))
    short = dataset.shortened(_PROBE_STEPS * spec.train.batch_size)
    precision = manifest.placement.precision
    try:
        trainer = Trainer(spec, short, manifest.outline.data, team, precision)
        trainer.run_epoch()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            started = time.perf_counter()
            trainer.run_epoch()
            seconds = time.perf_counter() - started
    except Exception:
        # The first trial has these values, and will report the reason.
        return 1.0, manifest.placement.memory
    busy = sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6
    free, total = torch.cuda.mem_get_info()
    return busy / seconds, total - free + dataset.train.pool.images.nbytes
