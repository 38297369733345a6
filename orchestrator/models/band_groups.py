"""Lets a backbone that takes RGB see any number of bands, three at a time.

Each group of bands passes through the backbone as an image of its own, and the head takes the
features of all groups side by side. So every band reaches the head even while the backbone is
frozen, whereas a widened first convolution would sum the bands before anything is learnt.
"""

import math

import torch
from torch import Tensor, nn

from orchestrator.models.parameters import backbone_heads
from orchestrator.models.plan import group_count


def grouping_matrix(bands: int) -> Tensor:
    """Returns the weight of each band (column) in each channel of each group (row).

    The one or two bands that are left over each form a grey image. Where there are too many
    bands, as in a hyperspectral image, neighbouring ones are averaged.
    """
    groups, identity = group_count(bands), torch.eye(bands)
    if groups < bands // 3 + bands % 3:
        if bands < 3 * groups:
            return identity[torch.arange(3 * groups).clamp(max=bands - 1)]
        return torch.stack([rows.mean(dim=0) for rows in identity.tensor_split(3 * groups)])
    whole = bands - bands % 3
    return torch.cat([identity[:whole], identity[whole:].repeat_interleave(3, dim=0)])


def widen_heads(network: nn.Module, classes: int, groups: int) -> None:
    """Makes a backbone's heads take the features of so many consecutive images as one image's."""
    for name in backbone_heads(network, classes) if groups > 1 else ():
        head = network.get_submodule(name)
        assert isinstance(head, nn.Linear | nn.Conv2d)
        head.weight = nn.Parameter(widened(head.weight.detach(), groups))
        size = "in_features" if isinstance(head, nn.Linear) else "in_channels"
        setattr(head, size, head.weight.shape[1])
        head.register_forward_pre_hook(_join_groups)


def widened(weight: Tensor, groups: int) -> Tensor:
    """Returns the weights of a head for several groups, which gives scores of the same size."""
    return torch.cat([weight] * groups, dim=1) / math.sqrt(groups)


def joined(features: Tensor, groups: int) -> Tensor:
    """Turns (image and group, feature, ...) into (image, group and feature, ...)."""
    return features.reshape(-1, groups * features.shape[1], *features.shape[2:])


class SplitGroups(nn.Module):
    """Undoes `joined`, so that cached features can go on through the backbone."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, features: Tensor) -> Tensor:
        return features.reshape(-1, features.shape[1] // self.groups, *features.shape[2:])


def _join_groups(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Features from the cache are joined already, and stay as they are."""
    assert isinstance(head.weight, Tensor)
    return joined(inputs[0], head.weight.shape[1] // inputs[0].shape[1])
