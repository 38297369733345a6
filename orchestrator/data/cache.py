"""Each dataset is decoded once, into arrays that all runs and trials map into memory."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import platformdirs

from orchestrator.data.fetching import decode, local_files
from orchestrator.data.images import Decoded, Labelled
from orchestrator.errors import InputError
from orchestrator.runs.files import locked, read_record, replacing, write_record
from orchestrator.runs.records import Record
from orchestrator.spec.data import DataSpec

CACHE_VARIABLE = "ORCHESTRATOR_CACHE"
_LAYOUT = 1
_ARRAYS = ("train-images", "train-labels", "test-images", "test-labels")


class _Index(Record):
    """Written last, so an entry that has one is whole."""

    classes: list[str]
    digest: str


def cache_root() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("orchestrator")


def load_decoded(data: DataSpec) -> tuple[Decoded, str]:
    """Returns the source's arrays and a digest of their content."""
    files = local_files(data)
    entry = cache_root() / f"{data.source}-{_fingerprint(files)}"
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with locked(entry):
            if not _read(entry):
                _fill(entry, data, files)
            if cached := _read(entry):
                return cached
            raise OSError("what was written cannot be read back")
    except OSError as error:
        reason = error.strerror or error
        raise InputError(
            f"cannot use {entry}: {reason}. {CACHE_VARIABLE} moves the cache"
        ) from None


def _fingerprint(files: list[Path]) -> str:
    stamps = [(str(file), (stat := file.stat()).st_size, stat.st_ctime_ns) for file in files]
    return hashlib.sha256(repr((_LAYOUT, stamps)).encode()).hexdigest()[:16]


def _read(entry: Path) -> tuple[Decoded, str] | None:
    """Returns None for an entry that is missing or damaged."""
    try:
        index = read_record(entry / "index.json", _Index)
        # Copy-on-write, as PyTorch cannot wrap a read-only array.
        arrays = [np.load(entry / f"{name}.npy", mmap_mode="c") for name in _ARRAYS]
    except (InputError, FileNotFoundError, ValueError, EOFError):
        return None
    if index is None:
        return None
    return Decoded(index.classes, Labelled(*arrays[:2]), Labelled(*arrays[2:])), index.digest


def _fill(entry: Path, data: DataSpec, files: list[Path]) -> None:
    scratch = entry / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)  # A killed download may have left a part.
    scratch.mkdir()
    try:
        decoded = decode(data, files, scratch)
    finally:
        shutil.rmtree(scratch)
    train, test = decoded.train, decoded.test
    digest = hashlib.sha256()
    arrays = (train.images, train.labels, test.images, test.labels)
    for name, array in zip(_ARRAYS, map(np.ascontiguousarray, arrays), strict=True):
        digest.update(array.data)
        with replacing(entry / f"{name}.npy") as draft, draft.open("wb") as file:
            np.save(file, array)
    write_record(entry / "index.json", _Index(classes=decoded.classes, digest=digest.hexdigest()))
