"""Runs a trained model on its validation images, for all that is fitted after the training.

That is one more validation than the epochs had. Where the training took the outputs of frozen
layers from the cache, so does this.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.dataset import DataSplits, Split
from orchestrator.data.familiarity import even_sample
from orchestrator.data.images import DecodedData, Indices
from orchestrator.data.loader import BatchLoader
from orchestrator.data.sampling import shuffled
from orchestrator.devices.base import Device
from orchestrator.devices.hardware import get_device
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.unfamiliar import fit_detector, moments
from orchestrator.models.build import AveragingModel
from orchestrator.training.checkpoints import Tensors
from orchestrator.training.frozen import FrozenLayers
from orchestrator.training.plan import FAMILIAR_IMAGES

_MOST_FAMILIAR_IMAGES = 1500
_CPU, _ALL = torch.device("cpu"), slice(None)


class Outputs(NamedTuple):
    """What a model makes of some images, on the CPU."""

    outputs: Tensor
    """Those of `Task.average`, which are not calibrated."""
    labels: Tensor
    features: Tensor
    """The first member's features, for an even sample of the images."""
    batch_size: int


def frozen_layers(
    model: Predictor, blocks: int | None, device: Device, decoded: DecodedData
) -> FrozenLayers | None:
    """Return the layers before the last `blocks`, if the model is one network with one view."""
    (scaler, network), *others = model.members
    if blocks is None or others or model.card.test_augment:
        return None
    return FrozenLayers.before(blocks, network, model.plans[0], scaler, device, decoded)


def layers_before_head(
    model: Predictor, best_epoch: int | None, decoded: DecodedData
) -> FrozenLayers | None:
    """If only the head was trained, return the other layers, whose fp32 features runs can share."""
    if model.plans[0].model.blocks_trained(best_epoch or 1) != 0:
        return None
    return frozen_layers(model, 0, get_device(model.device), decoded)


@torch.no_grad()
@keep_freed_memory()
def outputs_of(
    model: Predictor, split: Split, frozen: FrozenLayers | None = None, members: slice = _ALL
) -> Outputs:
    """Run the model, or some of its `members`, from the `frozen` features if all are cached."""
    loader = BatchLoader(split, model.device)
    parts: Sequence[tuple[nn.Module, nn.Module]] = model.members[members]
    if frozen and frozen.has(loader, np.arange(len(split))):
        parts, batch_size = [(nn.Identity(), frozen.rest_of(parts[0][1]))], frozen.batch_size
        batches = loader.in_order(batch_size, frozen.features)
    else:
        batches = loader.in_order(batch_size := model.batch_size)
    network = AveragingModel(parts, model.card.test_augment, model.task).eval()
    # A small tensor for each batch would fragment the heap, so the outputs share one.
    outputs, features = torch.empty(len(split), model.task.output_size), []
    stride = 1 + (len(split) - 1) // _MOST_FAMILIAR_IMAGES
    with get_device(model.device).exact_kernels(autotune=False):
        for first, (inputs, _) in zip(range(0, len(split), batch_size), batches, strict=True):
            outputs[first : first + batch_size], found = model.with_features(inputs, network)
            if len(sample := found[-first % stride :: stride]):
                features.append(sample.to("cpu", copy=True))
    return Outputs(outputs, loader.labels.cpu(), torch.cat(features), batch_size)


def out_of_fold_outputs(model: Predictor, dataset: DataSplits) -> Outputs:
    """Give each image to the one member of an ensemble of folds that did not train on it."""
    folds = (dataset.for_fold(member.fold or 1).validation for member in model.card.members)
    parts = [outputs_of(model, each, None, slice(at, at + 1)) for at, each in enumerate(folds)]
    outputs, labels, _, _ = zip(*parts, strict=True)
    return parts[0]._replace(outputs=torch.cat(outputs), labels=torch.cat(labels))


def familiarity_weights(
    model: Predictor, train: Split, features: Tensor, frozen: FrozenLayers | None = None
) -> Tensors:
    """Fit `unfamiliar` to the validation images' `features`, and to some training images.

    Those make up for a small validation set. More are taken if all layers but the head were
    `frozen`, as their features then cost nothing, and have not been fitted to those images.
    """
    positions = shuffled(len(train), 0)
    extra = positions[: max(FAMILIAR_IMAGES - len(features), 0)]
    if frozen and frozen.cut == frozen.graph.cut(0):
        most = max(_MOST_FAMILIAR_IMAGES - len(features), 0)
        extra = max(_in_cache(frozen, train, positions[:most]), extra, key=len)
    if len(extra):
        added = outputs_of(model, Split(train.pool, train.rows[extra]), frozen, slice(1))
        features = torch.cat([features, added.features])
    sample = BatchLoader(Split(train.pool, even_sample(train.pool.images, train.rows)), _CPU)
    blocks = sample.in_order(sample.chunk_images)
    return fit_detector(features, torch.cat([moments(pixels) for pixels, _ in blocks]))


def _in_cache(frozen: FrozenLayers, split: Split, positions: Indices) -> Indices:
    loader = BatchLoader(split, _CPU)
    return np.array([each[0] for each in positions[:, None] if frozen.has(loader, each)], np.int64)
