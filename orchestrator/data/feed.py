"""Batches of a split, ready for the network and on its device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.augment import DRAWS_PER_TRANSFORM, augment
from orchestrator.data.dataset import Split
from orchestrator.data.images import Indices
from orchestrator.data.sampling import batch_sizes, even_sizes, random_bits, share, shuffled
from orchestrator.data.scaling import PixelScaler
from orchestrator.spec.data import Augmentation

# Many batches are prepared in one go: as many as fit a CPU's cache, or hide a GPU's launches.
_CHUNK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
_RESIDENT_SHARE = 0.4
_ORDER, _AUGMENTATION = range(2)


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    total: int
    """Images in this batch over all workers."""

    def split(self, parts: int) -> list["Batch"]:
        if parts == 1:
            return [self]
        pairs = zip(self.images.tensor_split(parts), self.labels.tensor_split(parts), strict=True)
        return [Batch(images, labels, self.total) for images, labels in pairs]


class Feed:
    """Serves one worker's share of a split, from the GPU's memory if it fits there."""

    def __init__(
        self, split: Split, scaler: PixelScaler, device: torch.device, rank: int, workers: int
    ) -> None:
        self.split, self.scaler, self.device = split, scaler.to(device), device
        self.rank, self.workers = rank, workers
        self.images = torch.from_numpy(split.pool.images)
        self.labels = torch.from_numpy(split.pool.labels[split.rows]).to(device)
        self.rows = torch.from_numpy(split.rows)
        if _fits_on(device, len(split) * self.images[0].numel()):
            self.images = self.images.index_select(0, self.rows).to(device)
            self.rows = torch.arange(len(split), device=device)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """This worker's images, unchanged, for evaluation."""
        positions = np.arange(len(self.split))[share(len(self.split), self.rank, self.workers)]
        for start in range(0, len(positions), batch_size):
            images, labels = self._pixels(positions[start : start + batch_size])
            yield Batch(self._network_input(images, torch.float32), labels, len(labels))

    def shuffled(
        self,
        batch_size: int,
        transforms: Sequence[Augmentation],
        dtype: torch.dtype,
        key: tuple[int, ...],
    ) -> Iterator[Batch]:
        """One epoch. `key` alone decides the order and the augmentation."""
        count = len(self.split)
        order = shuffled(count, *key, _ORDER)
        width = DRAWS_PER_TRANSFORM * len(transforms)
        bits = random_bits(count * width, *key, _AUGMENTATION).reshape(count, width)
        totals = batch_sizes(count, batch_size)
        per_chunk = max(1, _CHUNK_VALUES[self.device.type] // (batch_size * self.images[0].numel()))
        start = 0
        for first in range(0, len(totals), per_chunk):
            chunk = totals[first : first + per_chunk]
            sizes = [even_sizes(total, self.workers)[self.rank] for total in chunk]
            shares = []
            for total in chunk:
                shares.append(order[start : start + total][share(total, self.rank, self.workers)])
                start += total
            positions = np.concatenate(shares)
            images, labels = self._pixels(positions)
            draws = torch.from_numpy((bits[positions] >> 40).astype(np.float32) / 2**24)
            images = self._network_input(augment(images, transforms, draws.to(self.device)), dtype)
            yield from map(Batch, images.split(sizes), labels.split(sizes), chunk)

    def _pixels(self, positions: Indices) -> tuple[Tensor, Tensor]:
        chosen = torch.from_numpy(positions).to(self.rows.device)
        images = self.images.index_select(0, self.rows[chosen]).to(self.device)
        return images.permute(0, 3, 1, 2).float(), self.labels[chosen.to(self.device)]

    def _network_input(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        # Built afresh, since one channel's strides are ambiguous and decide the kernels' layout.
        count, channels, height, width = pixels.shape
        laid_out = torch.empty(count, height, width, channels, dtype=dtype, device=self.device)
        return laid_out.permute(0, 3, 1, 2).copy_(self.scaler(pixels))


def _fits_on(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and size < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
