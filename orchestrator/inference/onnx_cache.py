"""Keeps the ONNX graphs of finished runs in the cache, so that each model is converted only once.

A graph is never read from a run's folder, since a run from someone else could hold one that
differs from its weights.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from orchestrator.data.cache_folder import ONNX_MODELS, cache_root, entry_key
from orchestrator.inference.onnx_predictor import OnnxInfo, OnnxPredictor, save_optimized
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.locations import Location, stamp

_MOST_MODELS = 10
_GRAPH_FILE, _INFO_FILE = "graph.onnx", "info.json"
_PACKAGE = Path(__file__).parents[1]


def cache_entry(folder: RunFolder) -> Path | None:
    """Name the folder for a run's final model, or return None if the run has no such model.

    The name changes whenever the model's files or this package's code do.
    """
    if not folder.has_final_model:
        return None
    files = [folder.manifest_file, folder.card_file, folder.weights_file]
    versions = [(str(each), _version(each)) for each in (*files, *sorted(_PACKAGE.rglob("*.py")))]
    if not all(version for _, version in versions):
        return None
    return cache_root() / entry_key(ONNX_MODELS, None) / entry_key("model", versions)


def load(entry: Path, folder: RunFolder, threads: int | None) -> OnnxPredictor | None:
    """Open what `store` wrote, unless it is missing or damaged."""
    with suppress(Exception):  # ONNX Runtime's errors have no base class of their own.
        info = OnnxInfo.model_validate_json((entry / _INFO_FILE).read_bytes())
        with suppress(OSError):
            os.utime(entry)  # The models that were used last are kept.
        return OnnxPredictor(folder, info, entry / _GRAPH_FILE, threads)
    return None


def store(entry: Path, info: OnnxInfo, graph: bytes) -> None:
    """Write a model and remove the oldest ones. A full or read-only cache merely costs time."""
    with suppress(Exception):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            (draft := Path(scratch, entry.name)).mkdir()
            (draft / _INFO_FILE).write_text(info.model_dump_json(), encoding="utf-8")
            save_optimized(graph, draft / _GRAPH_FILE)
            for file in draft.iterdir():
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())  # Or a power cut could leave weights of zeros.
            shutil.rmtree(entry, ignore_errors=True)
            draft.rename(entry)
        by_use = sorted(entry.parent.glob("*/"), key=lambda each: each.stat().st_mtime)
        for old in by_use[:-_MOST_MODELS]:
            shutil.rmtree(old)


def _version(file: Location) -> object:
    """A copy may keep a file's size and modification time, but never its time of change."""
    with suppress(OSError):
        return (stamp(file), file.stat().st_ctime_ns) if isinstance(file, Path) else stamp(file)
    return None
