"""Turns a split of the decoded images into batches on the device."""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.data.augment import augment, draw, mix, partners
from orchestrator.data.dataset import Split
from orchestrator.data.images import Indices, Pixels
from orchestrator.data.sampling import batch_sizes, shuffled
from orchestrator.data.scaling import PixelScaler
from orchestrator.data.shards import ShardedImages
from orchestrator.devices.hardware import get_device
from orchestrator.spec.data import Augmentation, Crop, Mix
from orchestrator.tasks.base import Batch

# Less than this stays in the system's page cache, and needs no prefetching.
_SURELY_CACHED_BYTES = 1 << 28
_BLOCKS_AHEAD = 2
_ORDER, _AUGMENTATION = range(2)

Features = Callable[["BatchLoader", Indices], Tensor]
"""Gives what a network's frozen layers make of a loader's images, to be served in their place."""


@dataclass(frozen=True)
class BatchRecipe:
    """How images and labels become a training batch."""

    batch_size: int
    transforms: Sequence[Augmentation]
    scaler: PixelScaler
    dtype: torch.dtype
    encode: Callable[[Tensor], Tensor]
    """Turns labels into targets, as `Task.encode` does."""
    features: Features | None = None
    is_made_square: bool = False
    """Whether the network resizes each image to a square, as a backbone does."""


class BatchLoader:
    """Serves one worker's part of a split, from the device's memory or else from the cache."""

    def __init__(self, split: Split, device: torch.device, rank: int = 0, workers: int = 1) -> None:
        self.split, self.device, self.rank, self.workers = split, device, rank, workers
        self.hardware, self.image_values = (
            get_device(device),
            math.prod(split.pool.images.shape[1:]),
        )
        self.labels = self._upload(split.pool.labels[split.rows])
        self.resident: Tensor | None = None
        self._decoding: dict[bytes, Future[Pixels]] = {}
        # Many batches are prepared in one go, to fill a CPU's cache or to hide a GPU's launches.
        self.chunk_images = max(1, self.hardware.chunk_values // self.image_values)

    def move_to_device(self) -> None:
        """Keep the whole split in the device's memory from now on, if that has room to spare."""
        images = self.split.pool.images
        if isinstance(images, ShardedImages) and images.is_remote and self.workers > 1:
            return  # Every worker would first have to fetch all images.
        shape = len(self.split), *images.shape[1:]
        if self.resident is None and (room := self.hardware.room_for_data(shape)) is not None:
            # It is copied in blocks, as the device may have more memory than the machine.
            for block in _blocks(np.arange(len(self.split)), self.chunk_images):
                room[block[0] : block[-1] + 1] = self._gather(block)
            self.resident = room

    def take(self, positions: Indices, features: Features | None = None) -> tuple[Tensor, Tensor]:
        """Return some images as floats of 0 to 255 (image, channel, height, width), and labels."""
        labels = self.labels[self._upload(positions)]
        if features:
            return features(self, positions), labels
        return self._gather(positions).permute(0, 3, 1, 2).float(), labels

    def in_order(
        self, batch_size: int, features: Features | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this worker's images and labels unchanged, for evaluation."""
        blocks = _blocks(self.own_part(np.arange(len(self.split))), batch_size)
        return (self.take(block, features) for block in self._prefetching(blocks, features))

    def shuffled(
        self, preparation: BatchRecipe, key: tuple[int, ...], skip: int = 0
    ) -> Iterator[Batch]:
        """Yield an epoch, less its first `skip` batches. `key` seeds order and augmentation."""
        count = len(self.split)
        draws = draw(preparation.transforms, count, (*key, _AUGMENTATION))
        ends = np.cumsum(batch_sizes(count, preparation.batch_size))
        batches = np.split(shuffled(count, *key, _ORDER), ends[:-1])[skip:]
        # An image's features can be far larger than its pixels, so they come a batch at a time.
        per_chunk = (
            1 if preparation.features else max(1, self.chunk_images // preparation.batch_size)
        )
        chunks = [batches[first : first + per_chunk] for first in range(0, len(batches), per_chunk)]
        own_parts = [[self.own_part(batch) for batch in chunk] for chunk in chunks]
        positions = self._prefetching(
            [np.concatenate(own) for own in own_parts], preparation.features
        )
        for chunk, own, all_own in zip(chunks, own_parts, positions, strict=True):
            prepared = self._prepare(all_own, preparation, draws)
            pieces = (tensor.split([len(each) for each in own]) for tensor in prepared)
            yield from map(Batch, *pieces, map(len, chunk))

    def own_part(self, positions: Indices) -> Indices:
        """Return those of the positions that this worker serves."""
        if self.workers == 1:
            return positions
        return np.array_split(positions, self.workers)[self.rank]

    def _gather(self, positions: Indices) -> Tensor:
        if self.resident is not None:
            return self.resident[self._upload(positions)]
        if decoding := self._decoding.pop(positions.tobytes(), None):
            return self._upload(decoding.result())
        images, rows = self.split.pool.images, self.split.rows[positions]
        if isinstance(images, ShardedImages):
            return self._upload(images[rows])
        return self._upload(np.asarray(images).take(rows, 0))

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return self.hardware.upload(torch.from_numpy(values))

    def _prefetching(self, blocks: list[Indices], features: Features | None) -> Iterator[Indices]:
        """While one block is worked on, the next ones are read from disk or decoded."""
        images, is_streamed = self.split.pool.images, self.resident is None
        # Where features are served, most images are never looked at.
        if is_streamed and isinstance(images, ShardedImages) and not features:
            return self._decoding_ahead(blocks, images)
        file = images.base if isinstance(images, np.ndarray) else None
        if is_streamed and isinstance(file, mmap.mmap) and images.nbytes > _SURELY_CACHED_BYTES:
            return self._reading_ahead(blocks, file)
        return iter(blocks)

    def _reading_ahead(self, blocks: list[Indices], file: mmap.mmap) -> Iterator[Indices]:
        file.madvise(mmap.MADV_RANDOM)
        for block, upcoming in _with_upcoming(blocks):
            for ahead in upcoming:
                for start in (self.split.rows[ahead] * self.image_values).tolist():
                    margin = start % mmap.PAGESIZE
                    file.madvise(mmap.MADV_WILLNEED, start - margin, self.image_values + margin)
            yield block

    def _decoding_ahead(self, blocks: list[Indices], images: ShardedImages) -> Iterator[Indices]:
        pool = ThreadPoolExecutor(_BLOCKS_AHEAD)
        try:
            for block, upcoming in _with_upcoming(blocks):
                for ahead in upcoming:
                    rows = self.split.rows[ahead]
                    self._decoding[ahead.tobytes()] = pool.submit(images.__getitem__, rows)
                yield block
        finally:
            self._decoding.clear()
            pool.shutdown(wait=False, cancel_futures=True)

    def _prepare(
        self, positions: Indices, preparation: BatchRecipe, draws: NDArray[np.float32]
    ) -> tuple[Tensor, Tensor, Tensor]:
        if preparation.features:
            features, labels = self.take(positions, preparation.features)
            return features, labels, preparation.encode(labels)

        def augmented(positions: Indices) -> tuple[Tensor, Tensor, Tensor]:
            images, labels = self.take(positions)
            own_draws = self._upload(draws[positions])
            squeeze = self._squeeze(positions, preparation)
            return augment(images, preparation.transforms, own_draws, squeeze), labels, own_draws

        images, labels, own_draws = augmented(positions)
        targets = preparation.encode(labels)
        for index, transform in enumerate(preparation.transforms):
            if isinstance(transform, Mix):
                others, other_labels, _ = augmented(partners(draws[:, index], positions))
                images, taken = mix(images, others, transform, own_draws[:, index])
                targets = targets.lerp(preparation.encode(other_labels), taken[:, None])
        return preparation.scaler(images, preparation.dtype), labels, targets

    def _squeeze(self, positions: Indices, preparation: BatchRecipe) -> Tensor | None:
        aspects, (height, width) = self.split.pool.aspects, self.split.pool.images.shape[1:3]
        if aspects is None or not any(isinstance(each, Crop) for each in preparation.transforms):
            return None
        seen_as = 1 if preparation.is_made_square else width / height
        return self._upload(aspects[self.split.rows[positions]] / seen_as)


def _with_upcoming(blocks: list[Indices]) -> Iterator[tuple[Indices, list[Indices]]]:
    """Pairs each block with those that are to be prefetched before it is worked on."""
    for index, block in enumerate(blocks):
        last = index + _BLOCKS_AHEAD
        yield block, blocks[last if index else 0 : last + 1]


def _blocks(positions: Indices, size: int) -> list[Indices]:
    return [positions[first : first + size] for first in range(0, len(positions), size)]
