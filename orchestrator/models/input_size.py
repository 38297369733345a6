"""Builds timm's fixed-size networks for `model.input_size`, and finds the sizes that work.

Sizes are tried on PyTorch's meta device, which computes shapes without values or downloads.
"""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from orchestrator.errors import SpecError
from orchestrator.spec.model import ModelSpec

PATH = "model.input_size"
# Patches are 14 or 16 pixels wide, or a multiple or a divisor of 16.
_USUAL_SIDES = sorted({*range(14, 1025, 14), *range(16, 1025, 16)})
_TRIED_EACH_WAY = 8


def timm_size_options(name: str, model: ModelSpec) -> dict[str, Any]:
    """The arguments that make timm's network take `model.input_size`, if it needs any."""
    if model.input_size is None or "img_size" in model.args:
        return {}
    needs_size = _needs_size(name, model.input_size, model.pretrained, json.dumps(model.args))
    return {"img_size": model.input_size} if needs_size else {}


def takes_size(make: Callable[[], nn.Module], side: int) -> bool:
    """Whether the network can be built, and accepts square images of that side."""
    try:
        with torch.device("meta"), torch.no_grad():
            make()(torch.zeros(2, 3, side, side))
    except Exception:
        return False
    return True


def nearest_sizes(side: int, works: Callable[[int], bool]) -> list[int]:
    """The nearest usual size below `side` that works, and the nearest above, if there are any."""
    below = [each for each in reversed(_USUAL_SIDES) if each < side]
    above = [each for each in _USUAL_SIDES if each > side]
    found = (next(filter(works, sides[:_TRIED_EACH_WAY]), None) for sides in (below, above))
    return [each for each in found if each]


@lru_cache(maxsize=64)
def _needs_size(name: str, side: int, is_pretrained: bool, args_json: str) -> bool:
    import timm

    config = timm.models.get_pretrained_cfg(name)
    if not config or not config.fixed_input_size or side == config.input_size[-1]:
        return False
    make = partial(timm.create_model, name, **json.loads(args_json))
    # Some adapt to any size by themselves. They keep their own, which their weights fit.
    if takes_size(make, side):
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
                raise SpecError(PATH, problem) from None
    return True


def _require_whole_patches(network: nn.Module, side: int) -> None:
    """timm would silently leave out the pixels beyond the last whole patch."""
    first = next((each for each in network.modules() if isinstance(each, nn.Conv2d)), None)
    if first and first.kernel_size == first.stride and side % first.stride[0]:
        raise SpecError(PATH, f"that is no multiple of its patch size, {first.stride[0]}")
