"""Turns a `ModelPlan` of any kind into a network, and networks into one averaging model."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.data.augment import views_of
from orchestrator.devices.cpu_convolution import adopt_layers
from orchestrator.devices.cpu_layers import in_channels_first
from orchestrator.devices.global_state import seeded
from orchestrator.models.backbones import blank_backbone, make_backbone
from orchestrator.models.band_groups import grouping_matrix, widen_heads
from orchestrator.models.custom import make_custom_module
from orchestrator.models.layers import initialise_layers, make_sequential
from orchestrator.models.plan import ModelPlan
from orchestrator.spec.data import View
from orchestrator.spec.model import Shape
from orchestrator.tasks.base import Task


def build_network(model_plan: ModelPlan, device: torch.device) -> nn.Module:
    """Builds the network, laid out for speed. Its weights are yet to be initialised or loaded."""
    model, shape = model_plan.model, model_plan.shape
    if model_plan.nodes:
        with seeded(0):
            network = make_sequential(model_plan.nodes)
        return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
    interpolation: str | None = model.interpolation
    if model.backbone:
        backbone = blank_backbone(model, model_plan.classes)
        inner, shape = backbone.network, (3, *[model.input_size or backbone.side] * 2)
        interpolation = backbone.interpolation if interpolation == "auto" else interpolation
        widen_heads(inner, model_plan.classes, model_plan.band_groups)
        adopt_layers(inner)
    else:
        inner = make_custom_module(model_plan, seed=0)
    is_last = model_plan.is_channels_last_on(device.type)
    layout = torch.channels_last if is_last else torch.contiguous_format
    for weight in (each for each in inner.parameters() if each.ndim == 4):
        weight.data = weight.data.clone(memory_format=layout)
    if model_plan.has_padded_avg_pool and device.type == "cuda":
        # A layer that permutes, as PoolFormer's norms do, would put the channels last again.
        for pool in (each for each in inner.modules() if isinstance(each, nn.AvgPool2d)):
            pool.register_forward_pre_hook(lambda _, inputs: in_channels_first(*inputs))
    adapter = InputAdapter(model_plan.shape, shape, layout, interpolation)
    parts = OrderedDict([("adapter", adapter), (model.kind, inner)])
    return nn.Sequential(parts).train().to(device)


def initialise(network: nn.Module, model_plan: ModelPlan, seed: int) -> None:
    """Gives a network its first weights. They are drawn on the CPU, so any device gets the same."""
    model = model_plan.model
    if model_plan.nodes:
        initialise_layers(network, model_plan, seed)
        return
    if model.backbone:
        fresh = make_backbone(model, model_plan.classes, seed, with_weights=True).network
        if model_plan.band_groups > 1:
            widen_heads(fresh := deepcopy(fresh), model_plan.classes, model_plan.band_groups)
    else:
        fresh = make_custom_module(model_plan, seed)
    network.get_submodule(model.kind).load_state_dict(fresh.state_dict())


class InputAdapter(nn.Module):
    """Gives a backbone or a custom module the size, channels and memory layout that it takes.

    With an `interpolation`, it resizes as Pillow does. Without one it resizes bilinearly and
    without antialiasing, which is what the runs that name none were trained with.
    """

    rows: Tensor
    columns: Tensor
    grouping: Tensor | None

    def __init__(
        self, given: Shape, shape: Shape, layout: torch.memory_format, interpolation: str | None
    ) -> None:
        super().__init__()
        self.shape, self.layout, self.interpolation = shape, layout, interpolation
        # Resizing is linear, and as two products it is fast, and exports to any runtime.
        for name, before, after in zip(("rows", "columns"), given[1:], shape[1:], strict=True):
            identity = torch.eye(before)[None, None]
            mode = interpolation or "bilinear"
            matrix = F.interpolate(identity, (after, before), mode=mode, antialias=True)
            self.register_buffer(name, matrix[0, 0], persistent=False)
        grouping = None if given[0] in (1, shape[0]) else grouping_matrix(given[0])
        self.register_buffer("grouping", grouping, persistent=False)

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.interpolation}"

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape[1:]:
            if self.interpolation:
                images = self.rows @ images @ self.columns.T
            else:
                images = F.interpolate(images, self.shape[1:], mode="bilinear")
        if self.grouping is not None:
            images = (self.grouping @ images.flatten(2)).reshape(-1, *self.shape)
        images = images.expand(-1, self.shape[0], -1, -1)
        return images.clone(memory_format=self.layout)


class AveragingModel(nn.Module):
    """Averages, as the task does that, what each network gives for each view of an image.

    Each member is a network, with the `PixelScaler` that comes before it.
    """

    def __init__(
        self, members: Sequence[tuple[nn.Module, nn.Module]], views: Sequence[View], task: Task
    ) -> None:
        super().__init__()
        self.scalers = nn.ModuleList(scaler for scaler, _ in members)
        self.networks = nn.ModuleList(network for _, network in members)
        self.views, self.task = views, task

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps float images of 0 to 255 (image, channel, height, width) to the task's outputs."""
        # An older run's module may squeeze away the batch axis of a single image.
        logits = [
            torch.atleast_2d(network(scaler(view)))
            for view in views_of(pixels, self.views)
            for scaler, network in zip(self.scalers, self.networks, strict=True)
        ]
        return self.task.average(logits)
