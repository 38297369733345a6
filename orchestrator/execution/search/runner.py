"""Trains the trials that one worker, or one team of workers, is ordered to."""

import gc
import time

import torch

from orchestrator.data.run_images import dataset_of
from orchestrator.errors import CannotLearnError
from orchestrator.execution.search.messages import Order, Report
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Saved
from orchestrator.spec.root import Spec
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.engine import Engine
from orchestrator.training.outlook import Outlook
from orchestrator.training.progress import ProgressWriter
from orchestrator.training.team import Team
from orchestrator.training.tensors import write_tensors

# A kill costs a trial this much work, or one epoch.
_SECONDS_BETWEEN_SAVES = 20


class TrialRunner:
    def __init__(self, folder: RunFolder, team: Team) -> None:
        self.folder, self.team, self.manifest = folder, team, folder.manifest()
        self.dataset = dataset_of(folder)
        self.order: Order | None = None
        self.progress = ProgressWriter(folder.progress_file)

    @property
    def is_broken(self) -> bool:
        """Some CUDA errors stay with the process."""
        try:
            torch.ones(1, device=self.team.device).item()
        except RuntimeError:
            return True
        return False

    def step(self, order: Order) -> Report:
        torch.set_num_threads(self._threads(order))
        is_first = order != self.order
        if is_first:
            self._take_up(order)
        engine = self.engine
        outlook = Outlook(engine) if len(engine.history.epochs) + 1 in order.rungs else None

        def on_step(epoch: int, images: int) -> None:
            if outlook:
                outlook.observe(images)
            if self.team.leads:
                self.progress(epoch, images)

        try:
            engine.run_epoch(on_step)
        except CannotLearnError as error:
            return Report(outcome="failed", history=engine.history, error=str(error))
        merit = outlook.merit() if outlook else None
        pauses = len(engine.history.epochs) == order.pause_at
        saved = self._save(order, pauses, is_first) if self.team.leads else None
        outcome = "finished" if engine.is_done else "paused" if pauses else "going"
        report = {"outcome": outcome, "history": engine.history, "outlook": merit, "saved": saved}
        return Report.model_validate(report)

    def _threads(self, order: Order) -> int:
        """A GPU's slots share its threads. A machine's have their own, and the last take all."""
        placement = self.manifest.placement
        if placement.device == "cuda":
            return max(1, int(placement.threads * order.device_share))
        in_use = None if placement.is_cluster else self.folder.search_state().last_slots
        return placement.threads * order.slots * placement.workers // (in_use or placement.workers)

    def _take_up(self, order: Order) -> None:
        placement = self.manifest.placement
        self.order = None
        vars(self).pop("engine", None)  # Its memory is wanted for the next one.
        if self.team.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            # So that a greedy trial fails itself, and not its neighbours.
            torch.cuda.set_per_process_memory_fraction(order.device_share, self.team.device)
        spec, data = Spec.from_document(order.spec), self.manifest.outline.data
        start = Checkpoint.load(self.folder.trial_checkpoint(order.start)) if order.start else None
        self.engine = Engine(spec, self.dataset, data, self.team, placement.precision, start=start)
        self.progress.close()
        self.progress = ProgressWriter(self.folder.trial(order.trial).progress_file)
        self.order, self.saved_at = order, time.monotonic()

    def _save(self, order: Order, pauses: bool, is_first: bool) -> Saved | None:
        engine, trial_folder = self.engine, self.folder.trial(order.trial)
        if engine.improved or is_first:
            # The trial's record is written later by the driver, so a kill can come between them.
            metadata = {"history": engine.history.model_dump_json()}
            write_tensors(trial_folder.weights_file, engine.best_weights, metadata)
        is_due = not order.pause_at and time.monotonic() > self.saved_at + _SECONDS_BETWEEN_SAVES
        if engine.is_done or not (pauses or is_due):
            return None
        saved = Saved(trial=order.trial, epoch=len(engine.history.epochs))
        engine.checkpoint().save(self.folder.trial_checkpoint(saved))
        self.saved_at = time.monotonic()
        return saved
