"""What a user hands to a trained model, in the form that training's own decoding takes."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.data.images import Earlier, Part, numbered
from orchestrator.data.pictures import Picture, is_picture
from orchestrator.data.sources.folder import walk
from orchestrator.data.sources.idx import read_idx
from orchestrator.data.sources.listing import read_csv
from orchestrator.data.sources.npz import read_npz
from orchestrator.data.sources.reading import kind_of_file
from orchestrator.data.values import Values, as_images
from orchestrator.errors import InputError
from orchestrator.runs.records.data import DataSummary
from orchestrator.spec.data import COLUMNS, ONLY_FOR, DataSpec
from orchestrator.spec.loading import load_spec

Input = str | os.PathLike[str] | Image.Image | Values
# These settings of the training data hold for more data of its kind. The run's `Reading` has the
# rest, which later data follows only where it fits.
_INHERITED = {"size", "resize", "exclude", "near_copies"}


def reading_options(
    trained_on: DataSpec, new: dict[str, Any], overrides: Mapping[str, Any]
) -> DataSpec:
    for path in overrides:
        if not path.startswith("data."):
            raise InputError(
                f"--set can say only how data is read here, as in data.path_column; not {path}"
            )
    inherited = trained_on.model_dump(include=_INHERITED)
    inherited |= {key: False for key in COLUMNS if getattr(trained_on, key) is False}
    inherited = {
        key: value
        for key, value in inherited.items()
        if new["source"] in ONLY_FOR.get(key, [new["source"]])
    }
    document = {"data": inherited | new, "model": {"layers": ["flatten"]}}
    return load_spec(document, overrides)[0].data


def gather(
    inputs: Input | Iterable[Input],
    trained_on: DataSpec,
    summary: DataSummary,
    earlier: Earlier,
    overrides: Mapping[str, Any],
) -> list[tuple[Part, DataSpec]]:
    """The images in their order, each part with the way to read it."""
    is_one = isinstance(inputs, str | os.PathLike | Image.Image | np.ndarray)
    items: list[tuple[int, Any]] = list(enumerate([inputs] if is_one else inputs))  # type: ignore[arg-type]
    found = []
    for kind, run in groupby(items, key=lambda item: _kind(item[1])):
        if kind == "pictures":
            data = reading_options(trained_on, {"source": "folder", "path": "."}, overrides)
            found.append((_pictures(list(run)), data))
            continue
        for index, item in run:
            path = "." if kind == "array" else os.fspath(item)
            source = {"source": "npz" if kind == "array" else kind, "path": path}
            data = reading_options(trained_on, source, overrides)
            if kind == "array":
                name = "array" if is_one else f"array[{index}]"
                images, _ = as_images(_batched(item, summary), data, "the array", earlier)
                found.append((Part("test", images, [], numbered(name, len(images))), data))
            else:
                found += [(part, data) for part in _parts(kind, Path(item), data, earlier)]
    if not any(part.names for part, _ in found):
        raise InputError("there are no pictures to label")
    return found


def _kind(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return "array"
    if isinstance(item, Image.Image) or Path(item).is_dir():
        return "pictures"
    return kind_of_file(Path(item)) or "pictures"


def _pictures(items: list[tuple[int, Any]]) -> Part:
    pictures: list[Picture] = []
    names = []
    for index, item in items:
        if isinstance(item, Image.Image):
            pictures.append(item)
            names.append(f"image[{index}]")
            continue
        path = os.fspath(item)
        paths = list(filter(is_picture, walk(path))) if Path(path).is_dir() else [path]
        if not paths:
            raise InputError(f"{path} holds no pictures")
        pictures += paths
        names += paths
    return Part("test", pictures, [], names)


def _batched(item: Values, summary: DataSummary) -> Values:
    """An array may be one image, and not rows of flat ones or a stack of thin ones."""
    sizes = [summary.shape[1:], *([summary.audit.smallest] if summary.audit else [])]
    flat = [channels * math.prod(size) for size in sizes for channels in (1, 3)]
    is_grey = item.ndim == 2 and item.shape[1] not in flat
    has_channels = item.ndim == 3 and item.shape[1:] not in sizes and item.shape[2] in (1, 3, 4)
    is_planar = item.shape == summary.shape
    return item[np.newaxis] if is_grey or has_channels or is_planar else item


def _parts(kind: str, file: Path, data: DataSpec, earlier: Earlier) -> list[Part]:
    if not file.is_file():
        raise InputError(f"there is no {file}")
    if kind == "idx":
        images = read_idx(file, 3)[..., np.newaxis]
        return [Part("test", images, [], numbered(file, len(images)))]
    parts = (read_csv if kind == "csv" else read_npz)(file, data, earlier, labelled=False).parts
    return [replace(part, labels=[]) for part in parts]
