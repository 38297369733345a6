"""Writes the values with which each trial of `model: auto` trains its candidate."""

import math
from typing import Any, NamedTuple

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.search import Candidate
from orchestrator.search.candidates import BACKBONES, WORTHWHILE_EPOCHS, is_small, scratch_layers

# The first block learns at this fraction of the head's rate.
_FIRST_BLOCK_LR = 0.1
# A head needs only to be near its solution before all layers are trained.
_IMAGES_BEFORE_FINE_TUNING, _IMAGES_PER_CLASS = 500, 10
# Until the network has seen each image a few times, augmentation only slows it down.
_EPOCHS_BEFORE_AUGMENTING = 2.5
_LARGE_BATCH_IMAGES = 20_000


class Recipe(NamedTuple):
    """A trial's values by their dotted paths, and a few words on what it trains."""

    params: dict[str, Any]
    trains: str


def most_epochs(candidate: Candidate) -> int:
    """Return the epochs beyond which a candidate is unlikely to improve."""
    return 10 if candidate.backbone else 30


def usual_epochs(candidate: Candidate, data: DataSummary) -> int:
    """Return the epochs for a run without a time limit. A larger dataset needs fewer."""
    images, least = (10_000, WORTHWHILE_EPOCHS) if candidate.backbone else (400_000, 5)
    return min(max(round(images / data.count("train")), least), most_epochs(candidate))


def head(candidate: Candidate, blocks: int, images: int | None = None) -> Recipe:
    """Fit only the head. The pass also caches the inputs of the `blocks` that may train later."""
    model = _backbone(candidate) | {"linear_probe": images or True, "trainable_blocks": blocks}
    params = {"model": model, "train.epochs": 1, **_adamw(candidate, batch_size=32)}
    return Recipe(params, f"head on {images:,} images" if images else "head")


def last_blocks(candidate: Candidate, blocks: int, epochs: int) -> Recipe:
    """Fit the head, and then train the last blocks on the cached outputs of the others."""
    params = head(candidate, blocks).params
    params["train.epochs"] += epochs
    # The fewer blocks move, the further each may before the features are spoilt.
    params["train.optimizer"]["lr"] *= round(BACKBONES[str(candidate.backbone)].blocks / blocks)
    return Recipe(params, f"last {blocks} blocks")


def all_layers(candidate: Candidate, data: DataSummary, epochs: float) -> Recipe:
    """Train the whole network for about so many epochs, which may be a fraction of one."""
    images, classes = data.count("train"), len(data.classes)
    batch_size = 64 if epochs * images >= _LARGE_BATCH_IMAGES else 32
    if candidate.backbone:
        first = max(_IMAGES_BEFORE_FINE_TUNING, _IMAGES_PER_CLASS * classes)
        model = _backbone(candidate) | {"linear_probe": first}
        params = {"model": model, "train.epochs": 1 + math.ceil(epochs)}
        params |= _adamw(candidate, batch_size)
    else:
        params = {
            "model": {"layers": scratch_layers(data.shape)},
            "train.epochs": math.ceil(epochs),
            "train.batch_size": 2 * batch_size if epochs * images >= _LARGE_BATCH_IMAGES else 32,
            "train.optimizer": {"name": "muon", "lr": 0.01},
            "train.schedule": "linear",
            "train.label_smoothing": 0.1 if data.task == "multiclass" else 0.0,
        }
    if epochs >= _EPOCHS_BEFORE_AUGMENTING:
        params["data.augment"] = _augmentation(candidate, data)
    return Recipe(params, "all layers")


def _augmentation(candidate: Candidate, data: DataSummary) -> list[Any]:
    """Choose only changes that are likely to leave an image's label true."""
    if data.task == "regression":
        return []  # The number may be a position, a size, an angle or a brightness.
    # Only colour pictures of some size are taken for photos. A flip would spoil a character.
    if data.shape[0] != 3 or is_small(data.shape):
        return [{"translate": 0.07}]
    if data.task == "multilabel":
        return ["flip"]  # A crop could cut off all that a tag stands for.
    # The smallest crop has about as many pixels as the network takes.
    area = round(min(max((candidate.side / max(data.shape[1:])) ** 2, 0.5), 0.8), 2)
    return [{"crop": area}, "flip"]


def briefly(candidate: Candidate, data: DataSummary, images: int) -> Recipe:
    """Train the whole network on so many images, with a schedule that ends there."""
    params = all_layers(candidate, data, images / data.count("train")).params
    steps = math.ceil(images / min(params["train.batch_size"], data.count("train")))
    return Recipe(params | {"train.steps": steps}, f"all layers for {steps:,} steps")


def _backbone(candidate: Candidate) -> dict[str, Any]:
    return {
        "backbone": candidate.backbone,
        "input_size": candidate.side,
        "interpolation": "auto",
        "freeze_batch_norm": True,
    }


def _adamw(candidate: Candidate, batch_size: int) -> dict[str, Any]:
    backbone = BACKBONES[str(candidate.backbone)]
    return {
        "train.batch_size": batch_size,
        "train.optimizer": {"name": "adamw", "lr": backbone.lr, "weight_decay": 0.05},
        "train.schedule": {"name": "linear", "warmup": 0.1},
        "train.layer_decay": round(_FIRST_BLOCK_LR ** (1 / backbone.blocks), 2),
    }
