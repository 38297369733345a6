"""The history that is saved inside a file of weights, read without loading the weights."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from orchestrator.runs.records.training import History
from orchestrator.storage.locations import Location

# A safetensors file begins with the length of its JSON header, which the format limits.
_LENGTH_BYTES, _MOST_HEADER_BYTES = 8, 100_000_000
_CHUNK_BYTES = 1 << 16


def matching_weights(recorded: History, weights: Location) -> History:
    """Corrects a history so that its best epoch is the one whose weights are in this file.

    The two are written one after the other, so they can differ in a run that has not finished.
    """
    try:
        saved = History.model_validate_json(json.loads(_header(weights))["__metadata__"]["history"])
    except (OSError, ValueError, KeyError, TypeError):
        return recorded  # Using the model reports a missing or damaged file; showing need not.
    if recorded.epochs[: len(saved.epochs)] != saved.epochs:
        return saved
    best = {"best_epoch": saved.best_epoch, "validation": saved.validation}
    return recorded.model_copy(update=best)


def _header(file: Location) -> bytes:
    start = bytearray()
    for chunk in _chunks(file):
        start += chunk
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if length > _MOST_HEADER_BYTES:
            break
        if len(start) >= _LENGTH_BYTES + length:
            return bytes(start[_LENGTH_BYTES : _LENGTH_BYTES + length])
    raise ValueError(f"{file} has no header")


def _chunks(file: Location) -> Iterator[bytes]:
    if isinstance(file, Path):
        with file.open("rb") as opened:
            yield from iter(partial(opened.read, _CHUNK_BYTES), b"")
    else:
        yield from file.store.read(str(file.key))
