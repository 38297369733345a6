"""Trains a run folder's model to the end, from its checkpoint if it has one."""

import time
from contextlib import closing, suppress

from orchestrator.data.run_images import dataset_of
from orchestrator.errors import CannotLearnError
from orchestrator.runs.files import write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.engine import Engine
from orchestrator.training.progress import ProgressWriter
from orchestrator.training.saver import Saver
from orchestrator.training.team import Team

_SECONDS_BETWEEN_SAVES = 60


def fit(folder: RunFolder, team: Team) -> None:
    manifest, has_begun = folder.manifest(), folder.checkpoint_file.exists()
    engine = Engine(
        folder.spec,
        dataset_of(folder),
        manifest.outline.data,
        team,
        manifest.placement.precision,
        manifest.schedules[-1],
        Checkpoint.load(folder.checkpoint_file) if has_begun else None,
    )
    # Every worker reaches the same verdict. The leader reports it, once it has recorded it.
    if not team.leads:
        with suppress(CannotLearnError):
            while not engine.is_done:
                engine.run_epoch()
        return
    try:
        _lead(engine, folder)
    except CannotLearnError:
        write_record(folder.history_file, engine.history)
        raise


def _lead(engine: Engine, folder: RunFolder) -> None:
    saved_at = time.monotonic()

    def save(after_seconds: float = _SECONDS_BETWEEN_SAVES) -> None:
        nonlocal saved_at
        if time.monotonic() >= saved_at + after_seconds:
            saver.save(engine.checkpoint())
            saved_at = time.monotonic()

    with (
        closing(Saver(folder, engine.history)) as saver,
        closing(ProgressWriter(folder.progress_file)) as progress,
    ):
        while not engine.is_done:
            engine.run_epoch(progress, on_tally=save)
            save(after_seconds=0)
