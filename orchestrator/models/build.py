"""Turns a `ModelPlan` of any kind into a network, and networks into a classifier."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.augment import views_of
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.cpu_convolution import adopt_convolutions
from orchestrator.devices.global_state import seeded
from orchestrator.models.backbones import blank_backbone, make_backbone
from orchestrator.models.custom import make_custom_module
from orchestrator.models.layers import initialise_layers, make_sequential
from orchestrator.models.plan import ModelPlan
from orchestrator.spec.data import View
from orchestrator.spec.model import Shape


def build_network(model_plan: ModelPlan, device: torch.device) -> nn.Module:
    """Builds the network, laid out for speed. Its weights are yet to be initialised or loaded."""
    model, shape = model_plan.model, model_plan.shape
    if model_plan.nodes:
        with seeded(0):
            network = make_sequential(model_plan.nodes)
        return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
    if model.backbone:
        backbone = blank_backbone(model, model_plan.classes)
        inner, shape = backbone.network, (3, *[model.input_size or backbone.side] * 2)
        adopt_convolutions(inner)
    else:
        inner = make_custom_module(model_plan, seed=0)
    layout = torch.channels_last if model_plan.is_channels_last else torch.contiguous_format
    for weight in (each for each in inner.parameters() if each.ndim == 4):
        weight.data = weight.data.clone(memory_format=layout)
    parts = OrderedDict([("adapter", InputAdapter(shape, layout)), (model.kind, inner)])
    return nn.Sequential(parts).train().to(device)


def initialise(network: nn.Module, model_plan: ModelPlan, seed: int) -> None:
    """Gives a network its first weights. They are drawn on the CPU, so any device gets the same."""
    model = model_plan.model
    if model_plan.nodes:
        initialise_layers(network, model_plan, seed)
        return
    if model.backbone:
        fresh = make_backbone(model, model_plan.classes, seed, with_weights=True).network
    else:
        fresh = make_custom_module(model_plan, seed)
    network.get_submodule(model.kind).load_state_dict(fresh.state_dict())


def freeze_all_but_head(network: nn.Module, model_plan: ModelPlan) -> None:
    """Leaves only the layers that give the class scores trainable."""
    network.requires_grad_(False)
    for name in model_plan.heads:
        network.get_submodule(name).requires_grad_(True)


class InputAdapter(nn.Module):
    """Gives a backbone or a custom module the size, channels and memory layout that it takes."""

    def __init__(self, shape: Shape, layout: torch.memory_format) -> None:
        super().__init__()
        self.shape, self.layout = shape, layout

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape[1:]:
            images = F.interpolate(images, self.shape[1:], mode="bilinear")
        images = images.expand(-1, self.shape[0], -1, -1)
        return images.clone(memory_format=self.layout)


class AveragingClassifier(nn.Module):
    """Averages the probabilities that each network gives to each view of an image."""

    def __init__(
        self, members: Sequence[tuple[PixelScaler, nn.Module]], views: Sequence[View]
    ) -> None:
        super().__init__()
        self.scalers = nn.ModuleList(scaler for scaler, _ in members)
        self.networks = nn.ModuleList(network for _, network in members)
        self.views = views

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps float images of 0 to 255 (image, channel, height, width) to log-probabilities."""
        # An older run's module may squeeze away the batch axis of a single image.
        answers = [
            torch.atleast_2d(network(scaler(view))).log_softmax(dim=1)
            for view in views_of(pixels, self.views)
            for scaler, network in zip(self.scalers, self.networks, strict=True)
        ]
        return torch.stack(answers).logsumexp(dim=0) - math.log(len(answers))
