"""Builds torchvision's and timm's classifiers, with a new head for the data's classes.

A library's constructor is slow, as it draws every weight. So `make_backbone` is called only for
first weights and for a weightless template, which `blank_backbone` copies for every other use.
The libraries are imported on first use, because each takes seconds.
"""

import json
import math
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from orchestrator.data.decoding import OnProgress
from orchestrator.data.downloads import downloading
from orchestrator.devices.global_state import GLOBAL_STATE_LOCK, seeded
from orchestrator.errors import InputError, SpecError
from orchestrator.models.blocks import Structure
from orchestrator.models.custom import as_spec_errors
from orchestrator.models.input_size import SIZE_PATH, needs_img_size, require_working_size
from orchestrator.models.parameters import backbone_heads, load_weights
from orchestrator.models.plan import PixelStatistics
from orchestrator.models.weight_files import TimmFile, TorchvisionFile, WeightsFile
from orchestrator.spec.base import suggest
from orchestrator.spec.model import ModelSpec

_PATH = "model.backbone"
# These have extra heads in training, and rescale their input if their weights expect that.
_INCEPTIONS = ("googlenet", "inception_v3")
# The size of the first class scores, relative to the features. It is not zero, because SqueezeNet's
# head is followed by a ReLU, and the diagnosis takes constant scores for a dead network.
_HEAD_GAIN = 0.03
_ANY_CLASSES = 7


@dataclass(frozen=True)
class Backbone:
    """A library's network, with the image side, statistics and resizing of its pretraining."""

    network: nn.Module
    side: int
    statistics: PixelStatistics
    interpolation: str


_in_use: WeakValueDictionary[tuple[str, int, int, bool], Backbone] = WeakValueDictionary()


def make_backbone(model: ModelSpec, classes: int, seed: int = 0, *, with_weights: bool) -> Backbone:
    """Constructs the network. `with_weights` loads its pretrained weights, if the spec wants them.

    While a caller holds the result, equal calls share it, so copy its weights and do not change it.
    """
    with_weights = with_weights and model.pretrained and not model.from_run
    key = _as_key(model), classes, seed, with_weights
    with seeded(seed), as_spec_errors(model), torch.no_grad():
        if (backbone := _in_use.get(key)) is None:
            backbone = _construct(model, classes, with_weights)
            _initialise_head(backbone.network, classes)
            _in_use[key] = backbone
    return backbone


def preload_backbone(model: ModelSpec, classes: int, seed: int) -> Backbone | None:
    """Returns a backbone whose weights are at hand, for a caller to hold while it is shared."""
    # A download waits until the spec has been checked, and planning explains any failure.
    with suppress(SpecError, ValueError):
        if model.backbone and not needs_download(model):
            return make_backbone(model, classes, seed, with_weights=True)
    return None


def _as_key(model: ModelSpec) -> str:
    return model.network_only().model_copy(update={"interpolation": None}).model_dump_json()


def structure_of(model: ModelSpec) -> Structure:
    """Looks at the backbone's layers, without drawing or loading its weights."""
    return _structure(_as_key(model.model_copy(update={"input_size": None})))


@lru_cache(maxsize=64)
def _structure(model_json: str) -> Structure:
    model = ModelSpec.model_validate_json(model_json)
    try:
        with torch.device("meta"), seeded(0):
            network = _construct(model, _ANY_CLASSES, with_weights=False).network
    except Exception:  # A few constructors read the values of their tensors.
        network = _template(model_json, _ANY_CLASSES).network
    return Structure.of(network, backbone_heads(network, _ANY_CLASSES))


def blank_backbone(model: ModelSpec, classes: int) -> Backbone:
    """Returns a new copy of the network whose parameters are all zero."""
    return _copy_without_weights(_template(_as_key(model), classes), "cpu")


@lru_cache(maxsize=16)
def _template(model_json: str, classes: int) -> Backbone:
    """Keeps a network's structure and buffers. Parameters on the meta device take no memory."""
    with GLOBAL_STATE_LOCK:  # Another thread may be adding to the mapping.
        held = [each for key, each in _in_use.items() if key[:2] == (model_json, classes)]
    model = ModelSpec.model_validate_json(model_json)
    backbone = held[0] if held else make_backbone(model, classes, with_weights=False)
    return _copy_without_weights(backbone, "meta")


def _copy_without_weights(backbone: Backbone, device: str) -> Backbone:
    # deepcopy takes what its memo holds for an object in place of copying that object.
    memo = {
        id(old): nn.Parameter(
            torch.zeros(old.shape, dtype=old.dtype, device=device), old.requires_grad
        )
        for old in backbone.network.parameters()
    }
    return deepcopy(backbone, memo)


def pretraining_statistics(model: ModelSpec, classes: int) -> PixelStatistics | None:
    """Returns the mean and deviation of each channel that a pretrained backbone expects."""
    is_pretrained = model.backbone and model.pretrained
    return _template(_as_key(model), classes).statistics if is_pretrained else None


def backbone_side(model: ModelSpec) -> int:
    """Returns the side of the images that the network takes, if possible without building it."""
    if model.input_size:
        return model.input_size
    with as_spec_errors(model):
        library, name = _find(model)
        if library == "torchvision":
            return int(TorchvisionFile(name).weights.transforms().crop_size[0])
        import timm

        config = timm.models.get_pretrained_cfg(name)
        overlay = model.args.get("pretrained_cfg_overlay") or {}
        # A network that timm has renamed has no configuration, and `args` may override one.
        if not config or "pretrained_cfg" in model.args or "input_size" in overlay:
            return _template(_as_key(model), 2).side
    return config.input_size[-1]


def needs_download(model: ModelSpec) -> bool:
    """Tells whether the backbone's pretrained weights are yet to be fetched to this machine."""
    if not model.pretrained or model.from_run or "pretrained_cfg_overlay" in model.args:
        return False
    return not _weights_file(model).is_at_hand()


def fetch_weights(model: ModelSpec, on_progress: OnProgress, *, offline: bool) -> None:
    """Downloads the pretrained weights if they are missing, or says how to supply them."""
    if needs_download(model):
        if offline:
            raise _weights_file(model).error(InputError("an earlier download got no answer"))
        _weights_file(model).download(on_progress)


def _weights_file(model: ModelSpec) -> WeightsFile:
    with as_spec_errors(model):
        library, name = _find(model)
        return TimmFile(name) if library == "timm" else TorchvisionFile(name)


def _construct(model: ModelSpec, classes: int, with_weights: bool) -> Backbone:
    library, name = _find(model)
    construct = _from_timm if library == "timm" else _from_torchvision
    return construct(name, model, classes, with_weights)


def _find(model: ModelSpec) -> tuple[str, str]:
    """Returns the library that has the backbone, and its name there."""
    import torchvision

    library, _, name = str(model.backbone).rpartition("/")
    known = torchvision.models.list_models(torchvision.models)
    if library not in ("", "torchvision", "timm"):
        raise SpecError(_PATH, "expected a name, torchvision/NAME or timm/NAME")
    if library != "timm" and name in known:
        return "torchvision", name
    if library != "torchvision":
        import timm

        if timm.is_model(name):
            return "timm", name
        known = timm.list_models() + ([] if library else known)
    hint = suggest(name, known)
    hint = hint if hint.startswith("did") else "torchvision's and timm's classifiers can be named"
    raise SpecError(_PATH, f"unknown backbone '{name}'; {hint}")


def _from_torchvision(name: str, model: ModelSpec, classes: int, with_weights: bool) -> Backbone:
    import torchvision

    weights = TorchvisionFile(name).weights
    preset = weights.transforms()
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        # It learns an embedding for each position in the image.
        options = {"image_size": model.input_size or preset.crop_size[0]}
        if model.pretrained and options["image_size"] != preset.crop_size[0]:
            raise SpecError(SIZE_PATH, f"it was pretrained at {preset.crop_size[0]}")
    if name in _INCEPTIONS:
        options = {"aux_logits": False, "init_weights": True, "transform_input": model.pretrained}
    network = torchvision.models.get_model(name, num_classes=classes, **options | model.args)
    if with_weights:
        try:
            with downloading():
                stored = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except Exception as error:
            raise _weights_file(model).error(error) from None
        load_weights(network, _without_head(stored, network, classes))
    statistics = tuple(preset.mean), tuple(preset.std)
    return Backbone(network, preset.crop_size[0], statistics, _usable(preset.interpolation.value))


def _without_head(stored: dict[str, Any], network: nn.Module, classes: int) -> dict[str, Any]:
    by_key = {_plain_key(key): tensor for key, tensor in stored.items()}
    head = tuple(f"{name}." for name in backbone_heads(network, classes))
    return {
        key: own
        if key.startswith(head) or key.endswith("num_batches_tracked")
        else by_key[_plain_key(key)]
        for key, own in network.state_dict().items()
    }


def _plain_key(key: str) -> str:
    """Undoes renamings: old DenseNet files say norm.1 for norm1, and ViT's linear_1 for 0."""
    return key.replace("mlp.linear_1", "mlp.0").replace("mlp.linear_2", "mlp.3").replace(".", "")


def _from_timm(name: str, model: ModelSpec, classes: int, with_weights: bool) -> Backbone:
    import timm

    options = model.args
    side = None if "img_size" in options else model.input_size
    if side and needs_img_size(name, side, model.pretrained, json.dumps(options)):
        options = {"img_size": side, **options}
    if with_weights and "pretrained_cfg_overlay" not in options and (file := TimmFile(name).path()):
        # timm would first ask the Hub for a newer file, which takes long where it is out of reach.
        options = {"pretrained_cfg_overlay": {"file": file, "custom_load": False}, **options}
    try:
        network: Any = timm.create_model(name, with_weights, num_classes=classes, **options)
    except Exception as error:
        if with_weights:
            raise _weights_file(model).error(error) from None
        raise
    config = network.pretrained_cfg
    statistics = tuple(config["mean"]), tuple(config["std"])
    return Backbone(network, config["input_size"][-1], statistics, _usable(config["interpolation"]))


def _usable(interpolation: str) -> str:
    """PyTorch antialiases only in these two ways, and the others are closest to bicubic."""
    return "bilinear" if interpolation == "bilinear" else "bicubic"


def _initialise_head(network: nn.Module, classes: int) -> None:
    """Starts the class scores near zero, so that the first loss is near ln(classes).

    The libraries' own rules are made for 1,000 classes. Some scale by the number of outputs, and
    with few classes give scores so large that their gradients damage the pretrained features.
    """
    for name in backbone_heads(network, classes):
        head: Any = network.get_submodule(name)
        nn.init.normal_(head.weight, std=_HEAD_GAIN / math.sqrt(head.weight[0].numel()))
        if head.bias is not None:
            nn.init.zeros_(head.bias)


def refuse_unfit_size(model: ModelSpec, classes: int, reason: str) -> None:
    """Raises `SpecError` with sizes that work, if the input size is why a backbone failed."""

    def make(side: int | None) -> Backbone:
        with seeded(0):
            return _construct(model.model_copy(update={"input_size": side}), classes, False)

    require_working_size(model, lambda side: make(side).network, make(None).side, reason)
