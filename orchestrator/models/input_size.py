"""Finds out which sizes of image a backbone takes, by trying them on PyTorch's meta device."""

import json
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import nn

from orchestrator.errors import SpecError
from orchestrator.spec.model import ModelSpec

SIZE_PATH = "model.input_size"
# Patches are 14 or 16 pixels wide, or a multiple or a divisor of 16.
_USUAL_SIDES = sorted({*range(14, 1025, 14), *range(16, 1025, 16)})
_TRIED_EACH_WAY = 8


def require_working_size(
    model: ModelSpec, make: Callable[[int], nn.Module], default_side: int, reason: str
) -> None:
    """Raises `SpecError` if the backbone fails at the spec's size, and works at some other.

    `make` builds the network for images of a given side, and `reason` says how it failed.
    """

    def works(side: int) -> bool:
        return _takes_size(partial(make, side), side)

    side, built_for = model.input_size or default_side, model.args.get("img_size")
    if works(side):
        return
    known = [default_side, built_for] if isinstance(built_for, int) else [default_side]
    if sizes := sorted({*filter(works, known), *_nearest_sizes(side, works)}):
        raise SpecError(
            SIZE_PATH,
            f"{model.backbone} cannot take images of {side} pixels ({reason}); "
            f"sizes that work: {', '.join(map(str, sizes))}",
        )


def _takes_size(make: Callable[[], nn.Module], side: int) -> bool:
    """Tries square images of that side on the meta device, which needs no values or downloads."""
    try:
        with torch.device("meta"), torch.no_grad():
            make()(torch.zeros(2, 3, side, side))
    except Exception:
        return False
    return True


def _nearest_sizes(side: int, works: Callable[[int], bool]) -> list[int]:
    """Finds the nearest usual size below `side` that works, and the nearest above."""
    below = [each for each in reversed(_USUAL_SIDES) if each < side]
    above = [each for each in _USUAL_SIDES if each > side]
    found = (next(filter(works, sides[:_TRIED_EACH_WAY]), None) for sides in (below, above))
    return [each for each in found if each]


@lru_cache(maxsize=64)
def needs_img_size(name: str, side: int, is_pretrained: bool, args_json: str) -> bool:
    """Says whether timm must be told the size to build a network that takes it."""
    import timm

    config = timm.models.get_pretrained_cfg(name)
    if not config or not config.fixed_input_size or side == config.input_size[-1]:
        return False
    make = partial(timm.create_model, name, **json.loads(args_json))
    # Some adapt to any size by themselves. They keep their own, which their weights fit.
    if _takes_size(make, side):
        return False
    with torch.device("meta"):
        network = make()
        _require_whole_patches(network, side)
        if is_pretrained:
            # Empty weights of the pretrained shapes show whether timm can resample them.
            weights = {"state_dict": network.state_dict(), "custom_load": False}
            make(img_size=side)  # A failure to build is not the fault of the weights.
            try:
                make(pretrained=True, img_size=side, pretrained_cfg_overlay=weights)
            except RuntimeError:
                problem = "its weights fit only their own size; pretrained: false allows others"
                raise SpecError(SIZE_PATH, problem) from None
    return True


def _require_whole_patches(network: nn.Module, side: int) -> None:
    """timm would silently leave out the pixels beyond the last whole patch."""
    first = next((each for each in network.modules() if isinstance(each, nn.Conv2d)), None)
    if first and first.kernel_size == first.stride and side % first.stride[0]:
        raise SpecError(SIZE_PATH, f"that is no multiple of its patch size, {first.stride[0]}")
