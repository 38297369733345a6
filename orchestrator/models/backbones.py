"""Classifiers from torchvision and timm, with a head for the data's classes."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import nn

from orchestrator.data.downloads import downloading
from orchestrator.devices.global_state import seeded
from orchestrator.errors import SpecError, explain, require_extra
from orchestrator.models.input_size import nearest_sizes, takes_size, timm_size_options
from orchestrator.models.parameters import backbone_heads, load_weights
from orchestrator.spec.base import suggest
from orchestrator.spec.model import ModelSpec

Statistics = tuple[tuple[float, ...], tuple[float, ...]]
_PATH = "model.backbone"
# These have extra heads in training, and rescale their input if their weights expect that.
_INCEPTIONS = ("googlenet", "inception_v3")
# The size of the first class scores, relative to the features. It is not zero, because SqueezeNet's
# head is followed by a ReLU, and the diagnosis takes constant scores for a dead network.
_HEAD_GAIN = 0.03


@dataclass(frozen=True)
class Backbone:
    network: nn.Module
    side: int
    statistics: Statistics
    """The mean and deviation of each channel in its pretraining."""


def make_backbone(model: ModelSpec, classes: int, seed: int = 0, *, with_weights: bool) -> Backbone:
    """The named network with a new head. `with_weights` loads its pretrained weights."""
    with seeded(seed):
        backbone = _from_library(model, classes, with_weights)
        _initialise_head(backbone.network, classes)
    return backbone


def refuse_unfit_size(model: ModelSpec, classes: int, reason: str) -> None:
    """For a backbone that failed: if the input size is the cause, names sizes that work."""

    def make(side: int | None) -> Backbone:
        sized = model.model_copy(update={"input_size": side})
        return make_backbone(sized, classes, with_weights=False)

    def works(side: int) -> bool:
        return takes_size(lambda: make(side).network, side)

    own = make(None).side
    side, built_for = model.input_size or own, model.args.get("img_size")
    if works(side):
        return
    known = [own, built_for] if isinstance(built_for, int) else [own]
    if sizes := sorted({*filter(works, known), *nearest_sizes(side, works)}):
        raise SpecError(
            "model.input_size",
            f"{model.backbone} cannot take images of {side} pixels ({reason}); "
            f"sizes that work: {', '.join(map(str, sizes))}",
        )


def _from_library(model: ModelSpec, classes: int, with_weights: bool) -> Backbone:
    import torchvision

    library, _, name = str(model.backbone).rpartition("/")
    known = torchvision.models.list_models(torchvision.models)
    if library not in ("", "torchvision", "timm"):
        raise SpecError(_PATH, "expected a name, torchvision/NAME or timm/NAME")
    if library != "timm" and name in known:
        return _from_torchvision(name, model, classes, with_weights)
    if library == "timm":
        require_extra("timm", "timm", f"the backbone {model.backbone}")
    if library != "torchvision" and find_spec("timm"):
        import timm

        if timm.is_model(name):
            return _from_timm(name, model, classes, with_weights)
        known = timm.list_models() + ([] if library else known)
    hint = suggest(name, known)
    hint = hint if hint.startswith("did") else "torchvision's and timm's classifiers can be named"
    raise SpecError(_PATH, f"unknown backbone '{name}'; {hint}")


def _from_torchvision(name: str, model: ModelSpec, classes: int, with_weights: bool) -> Backbone:
    import torchvision

    weights = torchvision.models.get_model_weights(name).DEFAULT
    preset = weights.transforms()
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        # It learns an embedding for each place in the image.
        options = {"image_size": model.input_size or preset.crop_size[0]}
        if model.pretrained and options["image_size"] != preset.crop_size[0]:
            raise SpecError("model.input_size", f"it was pretrained at {preset.crop_size[0]}")
    if name in _INCEPTIONS:
        options = {"aux_logits": False, "init_weights": True, "transform_input": model.pretrained}
    network = torchvision.models.get_model(name, num_classes=classes, **options | model.args)
    if with_weights:
        try:
            with downloading():
                stored = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except Exception as error:
            raise _no_weights(model, error) from None
        load_weights(network, _without_head(stored, network, classes))
    return Backbone(network, preset.crop_size[0], (tuple(preset.mean), tuple(preset.std)))


def _without_head(stored: dict[str, Any], network: nn.Module, classes: int) -> dict[str, Any]:
    by_letters = {_letters(key): tensor for key, tensor in stored.items()}
    head = tuple(f"{name}." for name in backbone_heads(network, classes))
    return {
        key: own
        if key.startswith(head) or key.endswith("num_batches_tracked")
        else by_letters[_letters(key)]
        for key, own in network.state_dict().items()
    }


def _letters(key: str) -> str:
    """Some files have older names: DenseNet's say norm.1 for norm1, and ViT's linear_1 for 0."""
    return key.replace("mlp.linear_1", "mlp.0").replace("mlp.linear_2", "mlp.3").replace(".", "")


def _from_timm(name: str, model: ModelSpec, classes: int, with_weights: bool) -> Backbone:
    import timm

    options = timm_size_options(name, model) | model.args
    try:
        network: Any = timm.create_model(name, with_weights, num_classes=classes, **options)
    except Exception as error:
        if with_weights:
            raise _no_weights(model, error) from None
        raise
    config = network.pretrained_cfg
    return Backbone(
        network, config["input_size"][-1], (tuple(config["mean"]), tuple(config["std"]))
    )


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


def _no_weights(model: ModelSpec, error: Exception) -> SpecError:
    return SpecError(
        _PATH,
        f"cannot get the weights of {model.backbone}: {explain(error)[:200]}\n"
        f"model.pretrained: false trains it from scratch",
    )
