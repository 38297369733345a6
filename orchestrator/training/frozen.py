"""Runs a backbone's frozen layers once for each image, and serves their outputs from the cache."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from orchestrator.data.entry import read_fingerprints
from orchestrator.data.images import DecodedData, Indices
from orchestrator.data.loader import BatchLoader
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.base import Device
from orchestrator.models.band_groups import SplitGroups, joined
from orchestrator.models.blocks import BlockGraph
from orchestrator.models.plan import ModelPlan
from orchestrator.training.callbacks import Callback
from orchestrator.training.feature_cache import FeatureCache, size_limit

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer


@dataclass(eq=False, repr=False)
class FrozenLayers(Callback):
    """A network's layers before a `cut`, from pixels to features, in the device's precision."""

    graph: BlockGraph
    cut: int
    network: nn.Module
    plan: ModelPlan
    scaler: PixelScaler
    device: Device
    fingerprints: NDArray[np.int64]
    """What identifies each image of the decoded data by its content."""
    earlier: "FrozenLayers | None" = None
    """If given, these layers go on from its features, so that one pass fills both caches."""

    @classmethod
    def before(
        cls,
        trainable_blocks: int,
        network: nn.Module,
        plan: ModelPlan,
        scaler: PixelScaler,
        device: Device,
        decoded: DecodedData,
    ) -> Self | None:
        """Return all layers before the last blocks, or None if the network cannot be cut there."""
        graph = BlockGraph(network, plan.heads)
        if (cut := graph.cut(trainable_blocks)) is None:
            return None
        fingerprints = read_fingerprints(decoded).view(np.int64)
        return cls(graph, cut, network, plan, scaler, device, fingerprints)

    @property
    def batch_size(self) -> int:
        """How many images pass through the layers at once."""
        return self.device.evaluation_batch_size(self.plan.widest)

    def features(self, loader: BatchLoader, positions: Indices) -> Tensor:
        """Return the features of some of a loader's images, computing only those that are new."""
        fingerprints = self.fingerprints[loader.split.rows[positions]].tolist()
        if not fingerprints:  # A worker's part of a small batch may be empty.
            return self.features(loader, np.zeros(1, np.int64))[:0]
        by_fingerprint = zip(fingerprints, positions.tolist(), strict=True)
        missing = [each for each in dict(by_fingerprint).items() if each[0] not in self._cache]
        for first in range(0, len(missing), self.batch_size):
            new, new_positions = zip(*missing[first : first + self.batch_size], strict=True)
            self._cache.add(list(new), self._compute(loader, np.array(new_positions)))
        batch = self.device.upload(self._cache.stack(fingerprints))
        return batch.contiguous(memory_format=self._layout(batch)).float()

    def has(self, loader: BatchLoader, positions: Indices) -> bool:
        """Say whether the features of all these images are in the cache."""
        fingerprints = self.fingerprints[loader.split.rows[positions]].tolist()
        return all(each in self._cache for each in fingerprints)

    def rest_of(self, network: nn.Module) -> nn.Module:
        """Return the layers after the cut, of the network or of a copy with averaged weights."""
        return self._after_cache(self.graph.between(network, self.cut))

    def fits_in_cache(self, loaders: Sequence[BatchLoader]) -> bool:
        """Say whether the cache can hold the features of all the loaders' images."""
        layers = self.graph.between(self.network, 0, self.cut)
        with self.device.inference(layers):
            values: int = layers(self.scaler(loaders[0].take(np.zeros(1, np.int64))[0])).numel()
        images = sum(len(each.split) for each in loaders)
        return images * values * self.device.dtype.itemsize <= size_limit()

    def on_epoch_end(self, trainer: "Trainer") -> None:
        self.save()

    def save(self) -> None:
        """Write the features that are so far only in memory."""
        self._cache.save()
        if self.earlier:
            self.earlier.save()

    def _compute(self, loader: BatchLoader, positions: Indices) -> Tensor:
        if self.earlier:
            inputs = self.earlier.features(loader, positions)
        else:
            inputs = self.scaler(loader.take(positions)[0])
        with self.device.inference(self._layers):
            features: Tensor = self._layers(inputs)
        return joined(features, self.plan.band_groups).to(self.device.dtype)

    def _after_cache(self, layers: nn.Module) -> nn.Module:
        """The cache has one row for each image, with the features of all its groups of bands."""
        groups = self.plan.band_groups
        return nn.Sequential(SplitGroups(groups), layers) if groups > 1 else layers

    @cached_property
    def _layers(self) -> nn.Module:
        if self.earlier:
            return self._after_cache(self.graph.between(self.network, self.earlier.cut, self.cut))
        return self.graph.between(self.network, 0, self.cut)

    @cached_property
    def _cache(self) -> FeatureCache:
        """Open the cache at first use, by when a checkpoint's weights have been loaded.

        Its key covers all that decides the features: weights, layers, preprocessing and dtype.
        """
        whole = nn.Sequential(self.scaler, self.graph.between(self.network, 0, self.cut))
        model, device = self.plan.model, self.device
        facts = whole, model.backbone, model.pretrained, model.args, self.plan.shape, device.dtype
        digest = hashlib.sha256(repr((*facts, device.torch_device.type)).encode())
        for tensor in (*whole.parameters(), *whole.buffers()):
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        return FeatureCache(digest.hexdigest())

    def _layout(self, batch: Tensor) -> torch.memory_format:
        is_last = batch.ndim == 4 and self.plan.is_channels_last_on(batch.device.type)
        return torch.channels_last if is_last else torch.contiguous_format
