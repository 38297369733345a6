"""One decoded dataset on disk: raw pixels that are mapped into memory, and their index."""

import hashlib
import math
import os
import shutil
from pathlib import Path

import numpy as np

from orchestrator.data.audit import (
    Copies,
    class_name,
    find_classes,
    label_numbers,
    lookalike_classes,
)
from orchestrator.data.decoding import OnProgress, choose_shape, decode, survey
from orchestrator.data.images import SPLITS, Contents, Decoded, Indices, Labelled, Part, Pixels
from orchestrator.data.pictures import Unreadable
from orchestrator.errors import InputError, SpecError
from orchestrator.runs.files import read_record, replacing, write_record, write_text
from orchestrator.runs.records.base import Record, Shape, format_shape
from orchestrator.runs.records.data import Audit
from orchestrator.spec.data import DataSpec

INDEX_FILE = "index.json"
FILES = ("pixels", "columns.npy", "names", INDEX_FILE)
"""In the order that they are written, so an entry that has its index is whole."""
_BLOCK_BYTES = 1 << 24
_NEARLY_BLACK = 16


class Index(Record):
    source: str
    classes: list[str]
    shape: Shape
    count: int
    digest: str
    audit: Audit | None


def read_entry(folder: Path) -> Decoded | None:
    """Returns None for an entry that is missing or damaged."""
    try:
        if (index := read_record(folder / INDEX_FILE, Index)) is None:
            return None
        pixels = _mapped(folder / "pixels", index.count, index.shape)
        labels, splits, groups = np.load(folder / "columns.npy")
    except (InputError, FileNotFoundError, ValueError, EOFError):
        return None
    pool = Labelled(pixels, labels)
    return Decoded(index.classes, pool, splits, groups, index.digest, index.audit, folder)


def write_entry(
    folder: Path, contents: Contents, data: DataSpec, largest_side: int, on_progress: OnProgress
) -> None:
    what, parts = data.path or data.source, contents.parts
    classes, headers = find_classes(contents, what), survey(parts, on_progress)
    shape = choose_shape(headers, data, largest_side)
    names = [class_name(name) for part in parts for name in part.names]
    _require_room(folder, len(names), shape)
    with replacing(folder / "pixels") as draft:
        fingerprints, unreadable = _write_pixels(draft, parts, shape, data, on_progress)
        skipped = [[names[row], reason] for row, reason in unreadable.items()]
        if skipped and not (data.skip_unreadable and fingerprints):
            raise _unreadable(skipped, len(names), what)

    kept = np.setdiff1d(np.arange(len(names)), list(unreadable))
    pixels = _mapped(folder / "pixels", len(kept), shape)
    if any(header.is_deep for header in headers) and (top := int(pixels.max())) <= _NEARLY_BLACK:
        raise SpecError(
            "data.bits",
            f"as {data.bits}-bit pictures these are nearly black; say how many bits they use, "
            f"such as {12 if top > 4 else 10 if top > 1 else 8}",
        )
    names, labels = [names[row] for row in kept], label_numbers(parts, classes)[kept]
    splits = np.concatenate([np.full(len(p.labels), SPLITS.index(p.split)) for p in parts])[kept]
    groups, audit = np.arange(len(kept)), None
    # A published dataset keeps its published splits, so that scores compare with others'.
    if not data.is_built_in:
        named = [group for part in parts for group in part.groups or [""] * len(part.labels)]
        copies = Copies(fingerprints, [named[row] or None for row in kept])
        notes = contents.notes + lookalike_classes(classes)
        audit = copies.audit(names, labels, splits, headers, skipped, notes)
        splits, groups = copies.without_leaks(splits), copies.groups

    with replacing(folder / "columns.npy") as draft, draft.open("wb") as file:
        np.save(file, np.stack([labels, splits, groups]))
    write_text(folder / "names", "\0".join(names))
    digest = _digest(pixels, labels, splits)
    if audit:
        digest.update(repr((classes, shape)).encode() + groups.tobytes())
    index = Index(
        source=what,
        classes=classes,
        digest=digest.hexdigest(),
        audit=audit,
        shape=shape,
        count=len(kept),
    )
    write_record(folder / INDEX_FILE, index)


def _write_pixels(
    target: Path, parts: list[Part], shape: Shape, data: DataSpec, on_progress: OnProgress
) -> tuple[list[bytes], dict[int, str]]:
    """Returns a fingerprint of each image, and by its row the reason for each that is missing."""
    fingerprints: list[bytes] = []
    unreadable, done, total = {}, 0, sum(len(part.labels) for part in parts)
    with target.open("wb") as file:
        for block in decode(parts, shape, data):
            if isinstance(block, Unreadable):
                unreadable[done], done = block.reason, done + 1
                continue
            file.write((block := np.ascontiguousarray(block)).data)
            fingerprints += [hashlib.sha256(image).digest()[:12] for image in block]
            on_progress("Decoding", done := done + len(block), total)
    return fingerprints, unreadable


def _mapped(file: Path, count: int, shape: Shape) -> Pixels:
    # Read-only, so that the system can drop its pages whenever memory is short.
    return np.memmap(file, np.uint8, "r", shape=(count, *shape[1:], shape[0]))


def _digest(pixels: Pixels, labels: Indices, splits: Indices) -> "hashlib._Hash":
    """Runs record this, so its order is part of their format."""
    digest, step = hashlib.sha256(), max(1, _BLOCK_BYTES // pixels[0].size)
    for rows in (np.flatnonzero(splits == split) for split in range(len(SPLITS))):
        for start in range(0, len(rows), step):
            digest.update(pixels[rows[start : start + step]].data)
        digest.update(labels[rows].data)
    return digest


def _require_room(folder: Path, count: int, shape: Shape) -> None:
    if (needed := count * math.prod(shape)) > (free := shutil.disk_usage(folder).free):
        raise SpecError(
            "data.size",
            f"{count:,} images of {format_shape(shape)} take {needed / 1e6:,.0f} MB, and the cache "
            f"in {folder.parent} has {free / 1e6:,.0f} MB free",
        )


def _unreadable(skipped: list[list[str]], total: int, what: str) -> InputError:
    if len(skipped) == total and len({reason for _, reason in skipped}) == 1:
        name, reason = skipped[0]
        hint = "; data.picture_folder says where a CSV's pictures are" * (reason == os.strerror(2))
        return InputError(
            f"none of the {total:,} pictures of {what} can be read, such as {name}: {reason}{hint}"
        )
    lines = "".join(f"\n  {name}: {reason}" for name, reason in skipped)
    return InputError(
        f"{len(skipped):,} of the {total:,} pictures of {what} cannot be read:{lines}\n"
        f"Mend or remove them, or set data.skip_unreadable: true."
    )
