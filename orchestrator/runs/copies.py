"""Copies a run between local folders, S3 and a cluster's head."""

from pathlib import Path, PurePath

from orchestrator.errors import InputError, WriteError
from orchestrator.runs.folder import TRANSIENTS, RunFolder
from orchestrator.storage.files import write_copy
from orchestrator.storage.locations import Location, files_under
from orchestrator.storage.locks import LOCK_FILE, claimed


def copy_run(source: RunFolder, out: Location) -> RunFolder:
    """Copies a run. An earlier copy at `out` is updated, unless it has since been resumed."""
    if _is_same_folder(source.path, out):
        return source
    target = RunFolder(out)
    if not target.manifest_file.exists():
        target.require_empty()
    else:
        theirs, ours = ([a.started for a in each.manifest().attempts] for each in (source, target))
        if ours != theirs[: len(ours)]:
            raise InputError(f"{out} holds another run, or has been resumed; choose a new folder")
    RunFolder.create(out, out.name)
    with claimed(out):
        target.result_file.unlink(missing_ok=True)
        # In this order, a copy that is cut short can be finished, and has no result until then.
        priority = {"run.json": -1, "result.json": 1}
        for name in sorted(files_under(source.path), key=lambda name: priority.get(name, 0)):
            if not any(map(PurePath(name).match, (*TRANSIENTS, LOCK_FILE))):
                _copy_unless_gone(source.path / name, out / name)
    return target


def _is_same_folder(source: Location, out: Location) -> bool:
    if isinstance(source, Path) and isinstance(out, Path):
        return out.exists() and out.samefile(source)
    return out == source


def _copy_unless_gone(source: Location, target: Location) -> None:
    """Copies a file, unless a search that is under way has just deleted it."""
    try:
        write_copy(source, target)
    except WriteError:
        if source.exists():
            raise
