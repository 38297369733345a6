"""Batches of a split, on the device."""

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.data.augment import augment, draw, mix, partners
from orchestrator.data.dataset import Split
from orchestrator.data.images import Indices
from orchestrator.data.sampling import batch_sizes, shuffled
from orchestrator.data.scaling import PixelScaler
from orchestrator.spec.data import Augmentation, Mix

# Many batches are prepared in one go: as many as fit a CPU's cache, or hide a GPU's launches.
_CHUNK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
_RESIDENT_SHARE = 0.4
_SURELY_CACHED_BYTES = 1 << 28
_BLOCKS_AHEAD = 2
_ORDER, _AUGMENTATION = range(2)


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    targets: Tensor
    """How much each class's log-probability counts in each image's loss."""
    total: int
    """Images in this batch over all workers."""

    def split(self, parts: int) -> list["Batch"]:
        if parts == 1:
            return [self]
        pieces = (tensor.tensor_split(parts) for tensor in self[:3])
        return list(map(Batch, *pieces, [self.total] * parts))


@dataclass(frozen=True)
class Preparation:
    """How images and labels become a training batch."""

    batch_size: int
    transforms: Sequence[Augmentation]
    scaler: PixelScaler
    dtype: torch.dtype
    target_table: Tensor


class BatchLoader:
    """Serves one worker's share of a split, from the GPU's memory or else from the cache."""

    def __init__(self, split: Split, device: torch.device, rank: int = 0, workers: int = 1) -> None:
        self.split, self.device, self.rank, self.workers = split, device, rank, workers
        self.image_values = split.pool.images[0].size
        self.labels = torch.from_numpy(split.pool.labels[split.rows]).to(device)
        self.resident: Tensor | None = None
        if _fits_on(device, len(split) * self.image_values):
            shape = len(split), *split.pool.images.shape[1:]
            resident = torch.empty(shape, dtype=torch.uint8, device=device)
            # In blocks, as the GPU may have more memory than the machine.
            for block in self._blocks(
                np.arange(len(split)), _CHUNK_VALUES["cuda"] // self.image_values
            ):
                resident[block[0] : block[-1] + 1] = self._gather(block)
            self.resident = resident

    def take(self, positions: Indices) -> tuple[Tensor, Tensor]:
        """Float pixels of 0 to 255 (image, channel, height, width), and their labels."""
        images = self._gather(positions).to(self.device)
        labels = self.labels[torch.from_numpy(positions).to(self.device)]
        return images.permute(0, 3, 1, 2).float(), labels

    def in_order(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's images, unchanged, for evaluation."""
        blocks = self._blocks(self._own(np.arange(len(self.split))), batch_size)
        yield from map(self.take, self._prefetching(blocks))

    def shuffled(self, how: Preparation, key: tuple[int, ...], skip: int = 0) -> Iterator[Batch]:
        """One epoch, less its first `skip` batches. `key` decides order and augmentation."""
        count = len(self.split)
        draws = draw(how.transforms, count, (*key, _AUGMENTATION))
        ends = np.cumsum(batch_sizes(count, how.batch_size))
        batches = np.split(shuffled(count, *key, _ORDER), ends[:-1])[skip:]
        per_chunk = max(1, _CHUNK_VALUES[self.device.type] // (how.batch_size * self.image_values))
        chunks = [batches[first : first + per_chunk] for first in range(0, len(batches), per_chunk)]
        shares = [[self._own(batch) for batch in chunk] for chunk in chunks]
        positions = self._prefetching([np.concatenate(own) for own in shares])
        for chunk, own, all_own in zip(chunks, shares, positions, strict=True):
            prepared = self._prepare(all_own, how, draws)
            pieces = (tensor.split([len(each) for each in own]) for tensor in prepared)
            yield from map(Batch, *pieces, map(len, chunk))

    def _own(self, positions: Indices) -> Indices:
        if self.workers == 1:
            return positions
        return np.array_split(positions, self.workers)[self.rank]

    def _blocks(self, positions: Indices, size: int) -> list[Indices]:
        return [
            positions[first : first + max(size, 1)]
            for first in range(0, len(positions), max(size, 1))
        ]

    def _gather(self, positions: Indices) -> Tensor:
        if self.resident is not None:
            return self.resident[torch.from_numpy(positions).to(self.device)]
        return torch.from_numpy(
            np.asarray(self.split.pool.images).take(self.split.rows[positions], 0)
        )

    def _prefetching(self, blocks: list[Indices]) -> Iterator[Indices]:
        """While one block is worked on, the system reads the next ones from disk."""
        images = self.split.pool.images
        is_streamed = self.resident is None and images.nbytes > _SURELY_CACHED_BYTES
        if not (is_streamed and isinstance(images.base, mmap.mmap)):
            yield from blocks
            return
        images.base.madvise(mmap.MADV_RANDOM)
        for index, block in enumerate(blocks):
            for ahead in blocks[index + _BLOCKS_AHEAD * bool(index) : index + _BLOCKS_AHEAD + 1]:
                for start in (self.split.rows[ahead] * self.image_values).tolist():
                    margin = start % mmap.PAGESIZE
                    images.base.madvise(
                        mmap.MADV_WILLNEED, start - margin, self.image_values + margin
                    )
            yield block

    def _prepare(
        self, positions: Indices, how: Preparation, draws: NDArray[np.float32]
    ) -> tuple[Tensor, Tensor, Tensor]:
        def augmented(positions: Indices) -> tuple[Tensor, Tensor, Tensor]:
            images, labels = self.take(positions)
            own_draws = torch.from_numpy(draws[positions]).to(self.device)
            return augment(images, how.transforms, own_draws), labels, own_draws

        images, labels, own_draws = augmented(positions)
        targets = how.target_table[labels]
        for index, transform in enumerate(how.transforms):
            if isinstance(transform, Mix):
                others, other_labels, _ = augmented(partners(draws[:, index], positions))
                images, taken = mix(images, others, transform, own_draws[:, index])
                targets = targets.lerp(how.target_table[other_labels], taken[:, None])
        return how.scaler(images, how.dtype), labels, targets


def _fits_on(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and size < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
