"""A backbone or the user's module: made, fitted to the data, and measured by running it."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.devices.cpu_convolution import adopt_convolutions
from orchestrator.devices.global_state import seeded
from orchestrator.errors import SpecError
from orchestrator.models.backbones import Statistics, make_backbone, refuse_unfit_size
from orchestrator.models.batch_independence import probe_in_eval_mode
from orchestrator.models.custom import blaming, make_module, read_code
from orchestrator.models.parameters import backbone_heads, module_heads
from orchestrator.models.plan import ModelPlan, Norm
from orchestrator.runs.records.base import Shape, format_shape
from orchestrator.runs.records.run import LayerRow
from orchestrator.runs.trust import is_stored
from orchestrator.spec.model import ModelSpec

_PROBE_IMAGES = 2
_LARGEST_PROBED_SIDE = 640


class Adapter(nn.Module):
    """Gives a network the size, channels and memory layout that it takes."""

    def __init__(self, shape: Shape, layout: torch.memory_format) -> None:
        super().__init__()
        self.shape, self.layout = shape, layout

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape[1:]:
            images = F.interpolate(images, self.shape[1:], mode="bilinear")
        images = images.expand(-1, self.shape[0], -1, -1)
        return images.clone(memory_format=self.layout)


def make_foreign(
    model_plan: ModelPlan, seed: int = 0, *, with_weights: bool = False
) -> tuple[nn.Sequential, Statistics | None]:
    model, shape, statistics = model_plan.model, model_plan.shape, None
    with seeded(seed), blaming(model), torch.no_grad():
        if model.backbone:
            made = make_backbone(model, model_plan.classes, seed, with_weights=with_weights)
            inner, statistics = made.network, made.statistics if model.pretrained else None
            shape = 3, *[model.input_size or made.side] * 2
            adopt_convolutions(inner)
        else:
            inner = make_module(model, shape, model_plan.classes)
        if any(map(nn.parameter.is_lazy, inner.parameters())):
            inner.eval()(torch.zeros(_PROBE_IMAGES, *shape))
        layout = torch.channels_last if model_plan.is_channels_last else torch.contiguous_format
        for weight in (each for each in inner.parameters() if each.ndim == 4):
            weight.data = weight.data.clone(memory_format=layout)
    parts = OrderedDict([("adapter", Adapter(shape, layout)), (model.kind, inner)])
    return nn.Sequential(parts).train(), statistics


def freeze_all_but_head(network: nn.Module, model_plan: ModelPlan) -> None:
    network.requires_grad_(False)
    for name in model_plan.heads:
        network.get_submodule(name).requires_grad_(True)


def backbone_side(model: ModelSpec) -> int:
    with blaming(model):
        return model.input_size or make_backbone(model, 2, with_weights=False).side


def measure(model: ModelSpec, shape: Shape, classes: int) -> ModelPlan:
    code = read_code(model) if model.module else b""
    model_plan = _measure(model.model_dump_json(), shape, classes, code)
    # A run that already has such a module can still be opened and resumed.
    if model.module and not is_stored(model):
        require_reliable_predictions(model_plan)
    return model_plan


def require_reliable_predictions(model_plan: ModelPlan) -> None:
    """Refuses a user's module whose answers are random, or depend on the batch or on its size."""
    if (model := model_plan.model).module:
        _probe(model.model_dump_json(), model_plan.shape, model_plan.classes, read_code(model))


@lru_cache(maxsize=64)
def _probe(model_json: str, shape: Shape, classes: int, code: bytes) -> None:
    model_plan = _measure(model_json, shape, classes, code)
    with seeded(0), blaming(model_plan.model):
        scores = probe_in_eval_mode(make_foreign(model_plan)[0], model_plan)
    _check_scores(scores[:_PROBE_IMAGES], model_plan)


@lru_cache(maxsize=64)
def _measure(model_json: str, shape: Shape, classes: int, code: bytes) -> ModelPlan:
    blank = ModelPlan(ModelSpec.model_validate_json(model_json), shape, classes)
    # Channels last is faster, but breaks a network that flattens with `view`.
    with suppress(SpecError):
        return _traced(blank)
    try:
        return _traced(replace(blank, is_channels_last=False))
    except SpecError as error:
        if blank.model.backbone:
            with blaming(blank.model):
                refuse_unfit_size(blank.model, classes, error.problem.rstrip(" .:"))
        raise


def _traced(blank: ModelPlan) -> ModelPlan:
    network, statistics = make_foreign(blank)
    calls: list[tuple[str, nn.Module, Shape]] = []

    def record(name: str, layer: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append((name, layer, tuple(output.shape[1:])))

    for name, layer in network.named_modules():
        layer.register_forward_hook(partial(record, name))
    # Without values, a size that cannot fit is measured, and refused, before it takes memory.
    is_huge = (blank.model.input_size or 0) > _LARGEST_PROBED_SIDE
    device = torch.device("meta" if is_huge else "cpu")
    with seeded(0), blaming(blank.model), torch.no_grad():
        scores = network.to(device)(torch.randn(_PROBE_IMAGES, *blank.shape, device=device))
    _check_scores(scores, blank)
    leaves = [(layer, torch.Size(shape)) for _, layer, shape in calls if not any(layer.children())]
    sizes = [shape.numel() for _, shape in leaves]
    weighted = ((x.weight, shape) for x, shape in leaves if isinstance(x, nn.Linear | nn.Conv2d))
    norms = (shape for _, x, shape in calls if isinstance(x, nn.BatchNorm1d | nn.BatchNorm2d))
    path = f"model.{blank.model.kind}"
    if not (parameters := _trainable(network)):
        raise SpecError(path, "the network has no weights to train")
    return replace(
        blank,
        parameters=parameters,
        multiply_adds=sum(weight[0].numel() * shape.numel() for weight, shape in weighted),
        values=sum(sizes),
        widest=max(sizes),
        operations=len(leaves),
        norms=[Norm(path, all(side == 1 for side in shape[1:])) for shape in norms],
        rows=_rows(calls, blank.model.kind),
        pretraining=statistics,
        heads=_heads(network, [name for name, _, _ in calls], blank),
    )


def _heads(network: nn.Sequential, calls: list[str], blank: ModelPlan) -> list[str]:
    if blank.model.module:
        return module_heads(network, calls, blank.classes)
    return [f"backbone.{name}" for name in backbone_heads(network.backbone, blank.classes)]


def _check_scores(scores: Any, blank: ModelPlan) -> None:
    path = f"model.{blank.model.kind}"
    if not isinstance(scores, Tensor) or scores.shape != (_PROBE_IMAGES, blank.classes):
        is_tensor = isinstance(scores, Tensor)
        found = format_shape(tuple(scores.shape)) if is_tensor else f"a {type(scores).__name__}"
        raise SpecError(
            path,
            f"for {_PROBE_IMAGES} images it gives {found}, but the data has {blank.classes} "
            f"classes; a maker with a parameter `classes` is told that",
        )
    if blank.model.backbone:
        return
    if scores.min() >= 0 and torch.allclose(scores.sum(dim=1).float(), torch.ones(_PROBE_IMAGES)):
        raise SpecError(path, "it ends with a softmax, which the loss applies too; leave it out")


def _rows(calls: list[tuple[str, nn.Module, Shape]], kind: str) -> list[LayerRow]:
    """The adapter, the network's own parts as they were first called, and the whole."""
    rows: dict[str, LayerRow] = {}
    for name, layer, shape in calls:
        if name and name.count(".") <= 1:
            sizes = {"depth": name.count("."), "shape": shape, "parameters": _trainable(layer)}
            row = {"name": name.rpartition(".")[2], "detail": type(layer).__name__, **sizes}
            rows.setdefault(name, LayerRow.model_validate(row))
    adapter, whole = rows.pop("adapter"), rows.pop(kind)
    return [adapter.model_copy(update={"name": "input", "detail": ""}), whole, *rows.values()]


def _trainable(network: nn.Module) -> int:
    return sum(each.numel() for each in network.parameters() if each.requires_grad)
