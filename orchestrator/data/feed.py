"""Batches of a split, on the device."""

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
from orchestrator.data.sampling import batch_sizes, share, shuffled
from orchestrator.data.scaling import PixelScaler
from orchestrator.spec.data import Augmentation, Mix

# Many batches are prepared in one go: as many as fit a CPU's cache, or hide a GPU's launches.
_CHUNK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
_RESIDENT_SHARE = 0.4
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


class Feed:
    """Serves one worker's share of a split, from the GPU's memory if it fits there."""

    def __init__(self, split: Split, device: torch.device, rank: int = 0, workers: int = 1) -> None:
        self.split, self.device, self.rank, self.workers = split, device, rank, workers
        self.images = torch.from_numpy(split.pool.images)
        self.labels = torch.from_numpy(split.pool.labels[split.rows]).to(device)
        self.rows = torch.from_numpy(split.rows)
        if _fits_on(device, len(split) * self.images[0].numel()):
            self.images = self.images.index_select(0, self.rows).to(device)
            self.rows = torch.arange(len(split), device=device)

    def take(self, positions: Indices) -> tuple[Tensor, Tensor]:
        """Float pixels of 0 to 255 (image, channel, height, width), and their labels."""
        chosen = torch.from_numpy(positions).to(self.rows.device)
        images = self.images.index_select(0, self.rows[chosen]).to(self.device)
        return images.permute(0, 3, 1, 2).float(), self.labels[chosen.to(self.device)]

    def in_order(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's images, unchanged, for evaluation."""
        positions = self._own(np.arange(len(self.split)))
        for start in range(0, len(positions), batch_size):
            yield self.take(positions[start : start + batch_size])

    def shuffled(self, how: Preparation, key: tuple[int, ...]) -> Iterator[Batch]:
        """One epoch. `key` alone decides the order and the augmentation."""
        count = len(self.split)
        draws = draw(how.transforms, count, (*key, _AUGMENTATION))
        ends = np.cumsum(batch_sizes(count, how.batch_size))
        batches = np.split(shuffled(count, *key, _ORDER), ends[:-1])
        batch_values = how.batch_size * self.images[0].numel()
        per_chunk = max(1, _CHUNK_VALUES[self.device.type] // batch_values)
        for first in range(0, len(batches), per_chunk):
            chunk = batches[first : first + per_chunk]
            shares = [self._own(batch) for batch in chunk]
            prepared = self._prepare(np.concatenate(shares), how, draws)
            pieces = (tensor.split([len(own) for own in shares]) for tensor in prepared)
            yield from map(Batch, *pieces, map(len, chunk))

    def _own(self, positions: Indices) -> Indices:
        return positions[share(len(positions), self.rank, self.workers)]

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
