"""Decodes the files, pictures and arrays that a user hands to a model, just as training would."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.data.conversion import are_bands
from orchestrator.data.decoding import decode
from orchestrator.data.images import Pixels, SourcePart, TrainingReadOptions, numbered
from orchestrator.data.picture_files import Picture
from orchestrator.data.pictures import UnreadablePicture, is_picture
from orchestrator.data.run_images import read_options_of
from orchestrator.data.sources.detection import kind_of_file, kind_of_folder
from orchestrator.data.sources.kinds import read_unlabelled
from orchestrator.data.sources.picture_index import walk
from orchestrator.data.values import Values, as_images
from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import DataSummary
from orchestrator.spec.data import COLUMNS, ONLY_FOR, DataSpec
from orchestrator.spec.loading import load_spec

Input = str | os.PathLike[str] | Image.Image | Values
# These settings of the training data hold for more data of its kind. The run's `ReadOptions` has
# the rest, which later data follows only where it fits.
_INHERITED = {"size", "resize", "exclude", "near_copies"}


class InputReader:
    """Reads new images the way a run read its training data, from records that it loads once."""

    def __init__(self, folder: RunFolder) -> None:
        self.trained_on, self.summary = folder.spec.data, folder.manifest().outline.data
        self.earlier = read_options_of(folder)

    def data_spec(self, new: dict[str, Any], overrides: Mapping[str, Any]) -> DataSpec:
        """Return the settings for a `new` source: the run's where they apply, then `overrides`."""
        for path in overrides:
            if not path.startswith("data."):
                raise InputError(
                    f"--set can say only how data is read here, as in data.path_column; not {path}"
                )
        inherited = self.trained_on.model_dump(include=_INHERITED)
        inherited |= {key: False for key in COLUMNS if getattr(self.trained_on, key) is False}
        inherited = {
            key: value
            for key, value in inherited.items()
            if new["source"] in ONLY_FOR.get(key, [new["source"]])
        }
        document = {"data": inherited | new, "model": {"layers": ["flatten"]}}
        return load_spec(document, overrides)[0].data

    def read(
        self,
        inputs: Input | Iterable[Input],
        overrides: Mapping[str, Any],
        problems: dict[str, str],
    ) -> Iterator[tuple[list[str], Pixels]]:
        """Yield blocks of names and pixels in order, and note unreadable images in `problems`."""
        for part, data in self._gather(inputs, overrides):
            names = (name.encode(errors="replace").decode() for name in part.names)
            for block in decode([part], self.summary.shape, data, self.earlier.reading):
                if isinstance(block, UnreadablePicture):
                    problems[next(names)] = block.reason
                else:
                    yield list(islice(names, len(block))), block

    def _gather(
        self, inputs: Input | Iterable[Input], overrides: Mapping[str, Any]
    ) -> list[tuple[SourcePart, DataSpec]]:
        is_one = isinstance(inputs, str | os.PathLike | Image.Image | np.ndarray)
        items: list[tuple[int, Any]] = list(enumerate([inputs] if is_one else inputs))  # type: ignore[arg-type]
        found = []
        for kind, run in groupby(items, key=lambda item: _kind(item[1])):
            if kind == "pictures":
                data = self.data_spec({"source": "folder", "path": "."}, overrides)
                found.append((_pictures(list(run)), data))
                continue
            for index, item in run:
                path = "." if kind == "array" else os.fspath(item)
                source = {"source": "npz" if kind == "array" else kind, "path": path}
                data = self.data_spec(source, overrides)
                if kind == "array":
                    name = "array" if is_one else f"array[{index}]"
                    images, _ = as_images(
                        _batched(item, self.summary), data, "the array", self.earlier
                    )
                    found.append(
                        (SourcePart("test", images, [], numbered(name, len(images))), data)
                    )
                else:
                    found += [(part, data) for part in _parts(Path(item), data, self.earlier)]
        if not any(part.names for part, _ in found):
            raise InputError("there are no pictures to label")
        return found


def _kind(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return "array"
    if not isinstance(item, str | os.PathLike | Image.Image):
        raise InputError(f"expected a path, a Pillow image or a NumPy array, not {type(item)}")
    if isinstance(item, Image.Image):
        return "pictures"
    if not Path(item).is_dir():
        return kind_of_file(Path(item)) or "pictures"
    return "pictures" if (kind := kind_of_folder(Path(item))) in ("folder", "idx") else kind


def _pictures(items: list[tuple[int, Any]]) -> SourcePart:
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
    return SourcePart("test", pictures, [], names)


def _batched(item: Values, summary: DataSummary) -> Values:
    """Add a batch axis to an array that is one image, and not rows of flat or thin ones."""
    if are_bands(summary.shape[0]):
        return item[np.newaxis] if item.ndim == 3 else item
    sizes = [summary.shape[1:], *([summary.audit.smallest] if summary.audit else [])]
    flat = [channels * math.prod(size) for size in sizes for channels in (1, 3)]
    is_grey = item.ndim == 2 and item.shape[1] not in flat
    has_channels = item.ndim == 3 and item.shape[1:] not in sizes and item.shape[2] in (1, 3, 4)
    is_planar = item.shape == summary.shape
    return item[np.newaxis] if is_grey or has_channels or is_planar else item


def _parts(path: Path, data: DataSpec, earlier: TrainingReadOptions) -> list[SourcePart]:
    if not path.exists():
        raise InputError(f"there is no {path}")
    return read_unlabelled(path, data, earlier)
