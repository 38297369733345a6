"""Trains a run folder's model to the end, from its checkpoint if it has one."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from orchestrator.data.dataset import load_dataset
from orchestrator.errors import CannotLearnError
from orchestrator.runs.files import write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.engine import Engine
from orchestrator.training.progress import ProgressWriter
from orchestrator.training.team import Team


def fit(folder: RunFolder, team: Team) -> None:
    spec, manifest = folder.spec, folder.manifest()
    precision = manifest.attempts[-1].placement.precision
    dataset = load_dataset(spec.data)
    engine = Engine(spec, dataset, manifest.outline.data, team, precision, manifest.schedules[-1])
    if folder.checkpoint_file.exists():
        engine.restore(Checkpoint.load(folder.checkpoint_file))
    if team.leads:
        _lead(engine, folder)
        return
    # Every worker reaches the same verdict. The leader reports it, once it has recorded it.
    with suppress(CannotLearnError):
        while not engine.is_done:
            engine.run_epoch()


def _lead(engine: Engine, folder: RunFolder) -> None:
    """Each epoch is saved while the next one trains. Leaving waits for the save under way."""
    progress = ProgressWriter(folder.progress_file)
    with ThreadPoolExecutor(max_workers=1) as saver:
        # A kill may have come between the checkpoint and the history.
        saving: Future[None] = saver.submit(write_record, folder.history_file, engine.history)
        while not engine.is_done:
            try:
                engine.run_epoch(progress)
            except CannotLearnError:
                saving.result()
                write_record(folder.history_file, engine.history)
                raise
            saving.result()
            saving = saver.submit(_save, engine.checkpoint(), folder)
        saving.result()


def _save(checkpoint: Checkpoint, folder: RunFolder) -> None:
    checkpoint.save(folder.checkpoint_file)
    write_record(folder.history_file, checkpoint.history)
