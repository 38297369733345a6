"""Plans a backbone or a custom module by running it on a few random images."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator.devices.global_state import seeded
from orchestrator.errors import SpecError
from orchestrator.models.backbones import pretraining_statistics, refuse_unfit_size
from orchestrator.models.blocks import parameter_depths
from orchestrator.models.build import build_network
from orchestrator.models.custom import as_spec_errors, probe_in_eval_mode, read_code
from orchestrator.models.parameters import backbone_heads, module_heads
from orchestrator.models.plan import BatchNormUse, ModelPlan
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.run import LayerRow
from orchestrator.runs.trust import is_stored
from orchestrator.spec.model import ModelSpec, Shape

_PROBE_IMAGES = 2
_LARGEST_PROBED_SIDE = 640
_CPU = torch.device("cpu")


def trace_model(model: ModelSpec, shape: Shape, classes: int) -> ModelPlan:
    """Measures the network's sizes and finds its head. The result is cached for the process."""
    code = read_code(model) if model.module else b""
    traced = _cached_trace(model.network_only().model_dump_json(), shape, classes, code)
    model_plan = replace(traced, model=model)
    # A run that already has such a module can still be opened and resumed.
    if model.module and not is_stored(model):
        require_reliable_predictions(model_plan)
    return model_plan


def require_reliable_predictions(model_plan: ModelPlan) -> None:
    """Refuses a user's module whose answers are random, or depend on the batch or on its size."""
    if (model := model_plan.model).module:
        as_json = model.network_only().model_dump_json()
        _probe(as_json, model_plan.shape, model_plan.classes, read_code(model))


@lru_cache(maxsize=64)
def _probe(model_json: str, shape: Shape, classes: int, code: bytes) -> None:
    model_plan = _cached_trace(model_json, shape, classes, code)
    with seeded(0), as_spec_errors(model_plan.model):
        scores = probe_in_eval_mode(build_network(model_plan, _CPU), model_plan)
    _check_scores(scores[:_PROBE_IMAGES], model_plan)


@lru_cache(maxsize=64)
def _cached_trace(model_json: str, shape: Shape, classes: int, code: bytes) -> ModelPlan:
    """Takes the module's `code` only so that an edited file misses the cache."""
    draft = ModelPlan(ModelSpec.model_validate_json(model_json), shape, classes)
    # Channels last is faster, but breaks a network that flattens with `view`.
    with suppress(SpecError):
        return _trace(draft)
    try:
        return _trace(replace(draft, is_channels_last=False))
    except SpecError as error:
        if draft.model.backbone:
            with as_spec_errors(draft.model):
                refuse_unfit_size(draft.model, classes, error.problem.rstrip(" .:"))
        raise


def _trace(draft: ModelPlan) -> ModelPlan:
    network = build_network(draft, _CPU)
    calls: list[tuple[str, nn.Module, Shape]] = []

    def record(name: str, layer: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append((name, layer, tuple(output.shape[1:])))

    for name, layer in network.named_modules():
        layer.register_forward_hook(partial(record, name))
    # Without values, a size that cannot fit is measured, and refused, before it takes memory.
    is_huge = (draft.model.input_size or 0) > _LARGEST_PROBED_SIDE
    device = torch.device("meta" if is_huge else "cpu")
    with seeded(0), as_spec_errors(draft.model), torch.no_grad(), _PoolWatcher() as pools:
        scores = network.to(device)(torch.randn(_PROBE_IMAGES, *draft.shape, device=device))
    _check_scores(scores, draft)
    leaves = [(layer, torch.Size(shape)) for _, layer, shape in calls if not any(layer.children())]
    groups = draft.band_groups
    sizes = [groups * shape.numel() for _, shape in leaves]
    weighted = ((x.weight, shape) for x, shape in leaves if isinstance(x, nn.Linear | nn.Conv2d))
    norms = (shape for _, x, shape in calls if isinstance(x, nn.BatchNorm1d | nn.BatchNorm2d))
    path = f"model.{draft.model.kind}"
    if not (parameters := _trainable(network)):
        raise SpecError(path, "the network has no weights to train")
    heads = _heads(network, [name for name, _, _ in calls], draft)
    return replace(
        draft,
        parameters=parameters,
        multiply_adds=groups * sum(weight[0].numel() * shape.numel() for weight, shape in weighted),
        values=sum(sizes),
        widest=max(sizes),
        operations=len(leaves),
        norms=[BatchNormUse(path, all(side == 1 for side in shape[1:])) for shape in norms],
        rows=_rows(calls, draft.model.kind, groups),
        pretraining=pretraining_statistics(draft.model, draft.classes),
        has_padded_avg_pool=pools.has_seen_padding,
        heads=heads,
        blocks=max(1, *parameter_depths(network, heads).values()),
    )


class _PoolWatcher(TorchFunctionMode):
    """Notices an average pool with padding, whether it is a layer or a call of the function."""

    has_seen_padding = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.avg_pool2d:
            padding = args[3] if len(args) > 3 else (kwargs or {}).get("padding", 0)
            self.has_seen_padding |= bool(np.any(padding))
        return func(*args, **kwargs or {})


def _heads(network: nn.Module, calls: list[str], draft: ModelPlan) -> list[str]:
    if draft.model.module:
        return module_heads(network, calls, draft.classes)
    return [f"backbone.{name}" for name in backbone_heads(network.backbone, draft.classes)]


def _check_scores(scores: Any, draft: ModelPlan) -> None:
    path = f"model.{draft.model.kind}"
    if not isinstance(scores, Tensor) or scores.shape != (_PROBE_IMAGES, draft.classes):
        is_tensor = isinstance(scores, Tensor)
        found = format_shape(tuple(scores.shape)) if is_tensor else f"a {type(scores).__name__}"
        raise SpecError(
            path,
            f"for {_PROBE_IMAGES} images it gives {found}, but the data has {draft.classes} "
            f"classes; a constructor with a parameter `classes` is told that",
        )
    if draft.model.backbone:
        return
    if scores.min() >= 0 and torch.allclose(scores.sum(dim=1).float(), torch.ones(_PROBE_IMAGES)):
        raise SpecError(path, "it ends with a softmax, which the loss applies too; leave it out")


def _rows(calls: list[tuple[str, nn.Module, Shape]], kind: str, groups: int) -> list[LayerRow]:
    """Lists the input, the whole network, and its direct parts in the order of their calls."""
    rows: dict[str, LayerRow] = {}
    for name, layer, shape in calls:
        if name and name.count(".") <= 1:
            sizes = {"depth": name.count("."), "shape": shape, "parameters": _trainable(layer)}
            row = {"name": name.rpartition(".")[2], "detail": type(layer).__name__, **sizes}
            rows.setdefault(name, LayerRow.model_validate(row))
    adapter, whole = rows.pop("adapter"), rows.pop(kind)
    passes = f"{groups} groups of bands" if groups > 1 else ""
    return [adapter.model_copy(update={"name": "input", "detail": passes}), whole, *rows.values()]


def _trainable(network: nn.Module) -> int:
    return sum(each.numel() for each in network.parameters() if each.requires_grad)
