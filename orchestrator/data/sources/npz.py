"""Reads NumPy's npz, under the key names that Keras, MedMNIST and most scripts use."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.data.images import (
    Label,
    SourceContents,
    SourcePart,
    SplitName,
    TrainingReadOptions,
    numbered,
)
from orchestrator.data.sources.names import split_named
from orchestrator.data.values import Values, as_images, is_whole
from orchestrator.errors import InputError, some_of
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

_ROLES = {
    "images": ("x", "images", "image", "imgs", "data", "arr0"),
    "labels": ("y", "labels", "label", "targets", "target", "arr1"),
}
_CLASS_NAMES = ("classes", "class_names", "label_names")


def read_npz(
    file: Path, data: DataSpec, earlier: TrainingReadOptions | None = None, *, labelled: bool = True
) -> SourceContents:
    """Reads each split's arrays. Without `labelled`, as for `predict`, it needs no labels."""
    keys: dict[SplitName, dict[str, str]] = {}
    arrays = _load(file)
    for key in arrays:
        if meaning := _meaning(key):
            roles = keys.setdefault(meaning[0], {})
            if roles.setdefault(meaning[1], key) != key:
                raise InputError(
                    f"{file}: '{roles[meaning[1]]}' and '{key}' mean the same; keep one"
                )
    needed = {"images", "labels"} if labelled else {"images"}
    usable = {split: roles for split, roles in keys.items() if needed <= roles.keys()}
    if not usable:
        raise InputError(
            f"{file} has the arrays {some_of(list(arrays))}, but needs x and y, x_train and "
            f"y_train, or train_images and train_labels"
        )
    classes = next((as_text(arrays[key]) for key in _CLASS_NAMES if key in arrays), None)
    parts, order = [], data.pixel_order
    # The training images decide how flat rows unfold, so they come first.
    for split, roles in sorted(usable.items(), key=lambda each: each[0] != "train"):
        what, how = f"{file}: {roles['images']}", data.model_copy(update={"pixel_order": order})
        images, found = as_images(arrays[roles["images"]], how, what, earlier)
        order = order or found
        labels: Sequence[Label] = [""] * len(images)
        if labelled:
            labels = as_labels(arrays[roles["labels"]], classes, f"{file}: {roles['labels']}")
        if len(labels) != len(images):
            raise InputError(
                f"{file} has {len(images):,} {split} images, but {len(labels):,} labels"
            )
        parts.append(
            SourcePart(
                split, images, labels, numbered(f"{file.name}:{roles['images']}", len(images))
            )
        )
    used = {key for roles in usable.values() for key in roles.values()}
    unused = [key for key in arrays if key not in (*used, *_CLASS_NAMES)]
    why = "they are not named as a split's images and labels, like x_test and y_test"
    notes = [f"Left out, as {why}: {some_of(unused)}."] if unused else []
    parts.sort(key=lambda part: list(usable).index(part.split))
    columns = _column_names(parts, classes, file) if labelled else None
    return SourceContents(parts, classes, notes, ReadOptions(pixel_order=order), [], columns)


def _column_names(parts: list[SourcePart], names: list[str] | None, file: Path) -> list[str] | None:
    """Names the columns of labels that are rows. One-hot rows may stand beside class numbers."""
    if not (widths := {len(p.labels[0]) for p in parts if isinstance(p.labels[0], tuple)}):
        return None
    columns = names or list(map(str, range(max(widths))))
    if widths != {len(columns)}:
        raise InputError(
            f"{file}: each row of labels needs {len(columns)} values, not {min(widths)}"
        )
    for index, part in enumerate(parts):
        if isinstance(part.labels[0], str):
            rows = [tuple(str(int(each == name)) for name in columns) for each in part.labels]
            parts[index] = replace(part, labels=rows)
    return columns


def as_labels(values: Values, class_names: Sequence[str] | None, what: str) -> Sequence[Label]:
    """Reads numbers or text as a label for each image, and rows of several as tuples."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 2 and values.dtype.kind in "biuf":
        return list(map(tuple, (values + 0).astype(str).tolist()))
    if values.ndim != 1:
        raise InputError(f"{what} is {format_shape(values.shape)}, not one label or row an image")
    if values.dtype.kind in "SU" or not is_whole(values):
        return as_text(values.astype(str) if values.dtype.kind == "f" else values)
    numbers: list[int] = values.astype(np.int64).tolist()
    if class_names is None:
        return list(map(str, numbers))
    if min(numbers) < 0 or max(numbers) >= len(class_names):
        raise InputError(f"{what}: some labels lie outside its {len(class_names)} classes")
    return [class_names[number] for number in numbers]


def as_text(values: Values) -> list[str]:
    """Reads an array of text or bytes as a flat list of strings."""
    each = values.ravel().tolist()
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in each
    ]


def _load(file: Path) -> dict[str, Values]:
    try:
        with np.lib.npyio.NpzFile(file.open("rb"), own_fid=True) as archive:
            # Other arrays may be large, or pickled.
            return {
                key: archive[key] if _meaning(key) or key in _CLASS_NAMES else np.empty(0)
                for key in archive
            }
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise InputError(f"{file} is not an npz file, or is damaged") from None
    except ValueError as error:
        hint = (
            "it holds Python objects; save arrays of numbers or text"
            if "pickle" in str(error)
            else error
        )
        raise InputError(f"cannot read {file}: {hint}") from None


def _meaning(key: str) -> tuple[SplitName, str] | None:
    name = re.sub(r"[\W_]", "", key.lower())
    for role, words in _ROLES.items():
        for word in words:
            rest = name.removeprefix(word) if name.startswith(word) else name.removesuffix(word)
            if rest != name and (split := split_named(rest or "train")):
                return split, role
    return None
