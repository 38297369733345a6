"""Trains a run folder's model to the end, from its checkpoint if it has one."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

from orchestrator.data.run_images import dataset_of
from orchestrator.errors import CannotLearnError
from orchestrator.loggers.run_folder import ProgressWriter, Saver
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import Epoch
from orchestrator.storage.files import write_record
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.trainer import Trainer

OnEpoch = Callable[[Epoch], None]
"""Is called on every worker after each epoch."""

_SECONDS_BETWEEN_SAVES = 60


def fit(
    folder: RunFolder, team: DistributedContext, on_epoch: OnEpoch = lambda epoch: None
) -> None:
    manifest, has_begun = folder.manifest(), folder.checkpoint_file.exists()
    trainer = Trainer(
        folder.spec,
        dataset_of(folder),
        manifest.outline.data,
        team,
        manifest.placement.precision,
        manifest.schedules[-1],
        Checkpoint.load(folder.checkpoint_file) if has_begun else None,
    )
    # Every worker reaches the same verdict. The leader reports it, once it has recorded it.
    if not team.is_main_process:
        with suppress(CannotLearnError):
            while not trainer.is_done:
                trainer.run_epoch()
                on_epoch(trainer.history.epochs[-1])
        return
    try:
        _lead(trainer, folder, on_epoch)
    except CannotLearnError:
        write_record(folder.history_file, trainer.history)
        raise


def _lead(trainer: Trainer, folder: RunFolder, on_epoch: OnEpoch) -> None:
    saved_at = time.monotonic()

    def save(after_seconds: float = _SECONDS_BETWEEN_SAVES) -> None:
        nonlocal saved_at
        if time.monotonic() >= saved_at + after_seconds:
            saver.save(trainer.checkpoint())
            saved_at = time.monotonic()

    with (
        closing(Saver(folder, trainer.history)) as saver,
        closing(ProgressWriter(folder.progress_file)) as progress,
    ):
        while not trainer.is_done:
            trainer.run_epoch(progress, on_tally=save)
            save(after_seconds=0)
            on_epoch(trainer.history.epochs[-1])
