"""Keeps the ONNX graphs of finished runs in the cache, so that each model is converted only once.

A graph is never read from a run's folder, since a run from someone else could hold one that
differs from its weights.
"""

from contextlib import suppress
from pathlib import Path

from orchestrator.data.cache_folder import ONNX_MODELS, cache_root, entry_key
from orchestrator.errors import WriteError
from orchestrator.inference.onnx_predictor import OnnxInfo, OnnxPredictor
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.files import atomic_write, write_record
from orchestrator.storage.locations import Location, stamp

_MOST_MODELS = 10
_PACKAGE = Path(__file__).parents[1]


def cache_file(folder: RunFolder) -> Path | None:
    """Name the graph of a run's final model, or return None if the run has no such model.

    The name changes whenever the model's files or this package's code do.
    """
    if not folder.has_final_model:
        return None
    files = [folder.manifest_file, folder.card_file, folder.weights_file]
    versions = [(str(each), _version(each)) for each in (*files, *sorted(_PACKAGE.rglob("*.py")))]
    if not all(version for _, version in versions):
        return None
    return _folder() / f"{entry_key('model', versions)}.onnx"


def load(file: Path, folder: RunFolder, threads: int | None) -> OnnxPredictor | None:
    """Open what `store` wrote, unless it is missing or damaged."""
    with suppress(Exception):  # ONNX Runtime's errors have no base class of their own.
        info = OnnxInfo.model_validate_json(file.with_suffix(".json").read_bytes())
        with suppress(OSError):
            file.with_suffix(".json").touch()  # The models that were used last are kept.
        return OnnxPredictor(folder, info, file, threads)
    return None


def store(file: Path, info: OnnxInfo, graph: bytes) -> None:
    """Write a model and remove the oldest ones. A full or read-only cache merely costs time."""
    with suppress(OSError, WriteError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_record(file.with_suffix(".json"), info)
        with atomic_write(file) as draft:
            draft.write_bytes(graph)
        by_use = sorted(_folder().glob("*.json"), key=lambda each: each.stat().st_mtime)
        for old in by_use[:-_MOST_MODELS]:
            old.with_suffix(".onnx").unlink(missing_ok=True)
            old.unlink()


def _version(file: Location) -> object:
    """A copy may keep a file's size and modification time, but never its time of change."""
    with suppress(OSError):
        return (stamp(file), file.stat().st_ctime_ns) if isinstance(file, Path) else stamp(file)
    return None


def _folder() -> Path:
    return cache_root() / entry_key(ONNX_MODELS, None)
