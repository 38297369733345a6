"""Picks known images out of a source by their content, to fill a cache entry that was lost."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.decoding import OnProgress, decode
from orchestrator.data.duplicates import fingerprints
from orchestrator.data.entry import PIXELS_FILE, SHARDS_FILE, save_array
from orchestrator.data.images import SourcePart
from orchestrator.data.pictures import UnreadablePicture
from orchestrator.data.shard_decoding import write_shards
from orchestrator.errors import InputError
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec
from orchestrator.spec.model import Shape


@dataclass(frozen=True)
class ImageSearch:
    """Writes the images that have the `wanted` fingerprints into an entry, in that order.

    Both methods return each image's name in the source, or None if it is not there.
    """

    parts: Iterable[SourcePart]
    shape: Shape
    data: DataSpec
    reading: ReadOptions

    def write_raw(
        self, entry: Path, wanted: NDArray[np.uint64], on_progress: OnProgress
    ) -> list[str | None]:
        """Writes the file of pixels."""
        rows, names = defaultdict(list), list[str | None]([None] * len(wanted))
        for row, fingerprint in enumerate(wanted.tolist()):
            rows[fingerprint].append(row)
        shape = len(wanted), *self.shape[1:], self.shape[0]
        pixels = np.memmap(entry / PIXELS_FILE, np.uint8, "w+", shape=shape)
        for part in takewhile(lambda _: rows, self.parts):
            done = 0
            for block in decode([part], self.shape, self.data, self.reading):
                if isinstance(block, UnreadablePicture):
                    done += 1
                    continue
                for image, fingerprint in zip(block, fingerprints(block).tolist(), strict=True):
                    for row in rows.pop(fingerprint, ()):
                        pixels[row], names[row] = image, part.names[done]
                    on_progress("Decoding", done := done + 1, len(part.names))
        pixels.flush()
        return names

    def write_compact(
        self,
        entry: Path,
        wanted: NDArray[np.uint64],
        checksums: NDArray[np.uint32],
        on_progress: OnProgress,
    ) -> list[str | None]:
        """Writes shards of the whole source, and a table of just the wanted images."""
        parts = [part for part in self.parts if isinstance(part.images, list) and part.names]
        if not parts:
            return [None] * len(wanted)
        shards = write_shards(parts, self.shape, self.data, self.reading, entry, on_progress)
        every_name = (name for part in parts for name in part.names)
        names = [name for row, name in enumerate(every_name) if row not in shards.unreadable]
        known = {each: row for row, each in enumerate(shards.identities["fingerprint"].tolist())}
        rows = np.array([known.get(each, -1) for each in wanted.tolist()])
        if (is_found := rows >= 0).any():
            # An image that is gone gets another's place, so the caller must not use its row.
            save_array(entry / SHARDS_FILE, table := shards.table[rows])
            if (table["checksum"] != checksums)[is_found].any():
                raise InputError(
                    "this machine compresses the pictures to other bytes than the run was trained "
                    "on; install the version of Pillow that the run began with"
                )
        return [names[row] if row >= 0 else None for row in rows.tolist()]
