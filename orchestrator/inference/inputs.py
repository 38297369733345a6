"""Decodes the files, pictures and arrays that a user hands to a model, just as training would."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.conversion import are_bands
from orchestrator.data.decoding import decode, picture_reader
from orchestrator.data.images import Pixels, SourcePart, numbered
from orchestrator.data.picture_files import Picture
from orchestrator.data.pictures import UnreadablePicture
from orchestrator.data.read_options import read_options_of
from orchestrator.data.values import Values, as_images
from orchestrator.errors import InputError
from orchestrator.inference.chunks import Chunk, downloaded
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import DataSummary
from orchestrator.spec.data import COLUMNS, ONLY_FOR, DataSpec
from orchestrator.spec.loading import load_spec

# These settings of the training data hold for more data of its kind. The run's `ReadOptions` has
# the rest, which later data follows only where it fits.
_INHERITED = {"size", "resize", "exclude", "near_copies"}
_PICTURE_FILES = {"source": "folder", "path": "."}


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

    def picture_reader(self) -> Callable[[Picture], Pixels]:
        """Return a function that decodes one picture as `read` does."""
        data = self.data_spec(_PICTURE_FILES, {})
        return picture_reader(self.summary.shape, data, self.earlier.reading)

    def read(
        self, chunk: Chunk, overrides: Mapping[str, Any], problems: dict[str, str]
    ) -> Iterator[tuple[list[str], Pixels]]:
        """Yield blocks of names and pixels in order, and note unreadable images in `problems`."""
        with downloaded(chunk) as (local, failures):
            for part, data in self._parts(local, overrides):
                names = (name.encode(errors="replace").decode() for name in part.names)
                for block in decode([part], self.summary.shape, data, self.earlier.reading):
                    if isinstance(block, UnreadablePicture):
                        name = next(names)
                        problems[name] = failures.get(name, block.reason)
                    else:
                        yield list(islice(names, len(block))), block

    def _parts(
        self, chunk: Chunk, overrides: Mapping[str, Any]
    ) -> Iterator[tuple[SourcePart, DataSpec]]:
        if chunk.kind == "pictures":
            data = self.data_spec(_PICTURE_FILES, overrides)
            yield SourcePart("test", chunk.items, [], chunk.names), data
        elif chunk.kind == "arrays":
            data = self.data_spec({"source": "npz", "path": "."}, overrides)
            for item, name in zip(chunk.items, chunk.names, strict=True):
                images, _ = as_images(_batched(item, self.summary), data, "the array", self.earlier)
                yield SourcePart("test", images, [], numbered(name, len(images))), data
        else:
            # The readers of all sources load slowly, and picture files need none of them.
            from orchestrator.data.sources.kinds import read_unlabelled

            (path,) = chunk.items
            data = self.data_spec({"source": chunk.kind, "path": path}, overrides)
            yield from ((part, data) for part in read_unlabelled(Path(path), data, self.earlier))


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
