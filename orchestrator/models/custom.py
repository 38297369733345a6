"""Loads the user's own `nn.Module` from their file, and checks that it predicts reliably."""

import ast
import inspect
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

from orchestrator.devices.global_state import seeded
from orchestrator.errors import OrchestratorError, SpecError, explain
from orchestrator.models.plan import ModelPlan
from orchestrator.spec.base import suggest
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.locations import locate

_PATH = "model.module"
_IMAGES = 4
# A small network is run many times, which also catches a branch that is only rarely dropped.
_FEWEST_REPEATS, _MOST_REPEATS, _REPEATED_MULTIPLY_ADDS = 2, 50, 1e9
# Kernels round differently for each batch size. A real dependence is far above both limits.
_FRACTION_OF_SPREAD, _FRACTION_OF_SCORES = 1e-3, 1e-5
_NEARLY_ZERO = 1e-3


def read_code(model: ModelSpec) -> bytes:
    """Reads the Python file that `model.module` names."""
    file = model.module_file
    try:
        return locate(file).read_bytes()
    except OSError as error:
        raise SpecError(_PATH, f"cannot read {file}: {error.strerror or error}") from None


def make_custom_module(model_plan: ModelPlan, seed: int) -> nn.Module:
    """Calls the user's constructor with `model.args` and the facts about the data it names."""
    model, shape, classes = model_plan.model, model_plan.shape, model_plan.classes
    file, _, name = str(model.module).rpartition(":")
    with seeded(seed), as_spec_errors(model), torch.no_grad():
        names = vars(_import_file(read_code(model), file))
        if not callable(constructor := names.get(name)):
            own = (key for key, each in names.items() if callable(each) and key[0] != "_")
            raise SpecError(_PATH, f"{file} has no '{name}'; {suggest(name, own)}")
        facts = {
            **dict.fromkeys(("classes", "num_classes", "n_classes"), classes),
            **dict.fromkeys(("channels", "in_channels", "in_chans"), shape[0]),
            **dict.fromkeys(("shape", "input_shape"), shape),
        }
        asked = {
            key: facts[key] for key in inspect.signature(constructor).parameters if key in facts
        }
        network = constructor(**asked | model.args)
        if not isinstance(network, nn.Module):
            raise SpecError(_PATH, f"{name} gives a {type(network).__name__}, not an nn.Module")
        if any(map(nn.parameter.is_lazy, network.parameters())):
            network.eval()(torch.zeros(2, *shape))
    return network


@contextmanager
def as_spec_errors(model: ModelSpec) -> Iterator[None]:
    """Turns a failure in a library's or the user's code into a `SpecError`, with the line."""
    try:
        yield
    except OrchestratorError:
        raise
    except (Exception, SystemExit) as error:
        file = model.module_file
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        where = f"{locate(file).name}:{lines[-1]}: " if lines else ""
        raise SpecError(f"model.{model.kind}", f"{where}{explain(error)}") from None


@lru_cache(maxsize=4)
def _import_file(code: bytes, file: str) -> ModuleType:
    _refuse_neighbours(code, Path(file))
    module = ModuleType(f"orchestrator_model_{zlib.crc32(code):08x}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    # The file runs only once, so what it draws or seeds must not reach the first weights.
    with seeded(0):
        exec(compile(code, file, "exec"), vars(module))
    return module


def _refuse_neighbours(code: bytes, file: Path) -> None:
    """Refuses an import of a neighbouring file, because the run keeps only this one."""
    for node in ast.walk(ast.parse(code, file)):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module or ""] if isinstance(node, ast.ImportFrom) else names:
            top = file.with_name(name.partition(".")[0] or "__init__")
            if top.with_suffix(".py").exists() or (top / "__init__.py").exists():
                raise SpecError(
                    _PATH, f"it imports its neighbour {top.name}; move that into {file.name}"
                )


@torch.no_grad()
def probe_in_eval_mode(network: nn.Module, model_plan: ModelPlan) -> Tensor:
    """Returns the scores of a few random images, and alters the weights on the way.

    It raises `SpecError` if a score changes from call to call, or with the rest of its batch.
    """
    # A head or a layer scale that starts at zero would hide all that comes before it.
    for parameter in network.parameters():
        if parameter.is_floating_point() and (parameter.abs() < _NEARLY_ZERO).all():
            parameter.normal_(std=0.1)
    # The images differ in brightness and contrast, so that no two batches share their statistics.
    levels = torch.linspace(-1, 1, _IMAGES).view(-1, 1, 1, 1)
    images = torch.randn(_IMAGES, *model_plan.shape) * (1 + levels / 2) + levels
    network.eval()
    scores = _scores(network, images, model_plan)
    finite = scores.nan_to_num(0, 0, 0)
    spread = (finite - finite.mean(dim=0)).abs().max()
    tolerance = float(_FRACTION_OF_SPREAD * spread + _FRACTION_OF_SCORES * finite.abs().max())

    def differs(others: Tensor) -> bool:
        return not torch.allclose(others, scores, rtol=0, atol=tolerance, equal_nan=True)

    repeats = int(_REPEATED_MULTIPLY_ADDS / (_IMAGES * model_plan.multiply_adds + 1))
    repeats = min(max(repeats, _FEWEST_REPEATS), _MOST_REPEATS)
    if any(differs(_scores(network, images, model_plan)) for _ in range(repeats)):
        raise SpecError(
            _PATH,
            "its answers are random in eval mode: the same images got different scores. The likely "
            "cause is dropout or noise that ignores self.training; use nn.Dropout, or "
            "F.dropout(x, p, training=self.training)",
        )
    # Pairs come first: batch statistics fail outright on one image, which would hide the cause.
    for size in (2, 1):
        if differs(torch.cat([_scores(network, part, model_plan) for part in images.split(size)])):
            raise SpecError(
                _PATH,
                "its answer for an image depends on the other images in the batch, in eval mode. "
                f"The likely cause is {_mixing_cause(network)}",
            )
    return scores


def _scores(network: nn.Module, images: Tensor, model_plan: ModelPlan) -> Tensor:
    try:
        with as_spec_errors(model_plan.model):
            scores = network(images)
    except SpecError as error:
        found = error.problem
    else:
        if isinstance(scores, Tensor) and scores.shape == (len(images), model_plan.classes):
            return scores.to(torch.float32, copy=True)
        shape = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else None
        found = f"it gives {shape or f'a {type(scores).__name__}'}"
        found += f", not {(len(images), model_plan.classes)}"
    if len(images) > 1:
        raise SpecError(_PATH, f"it fails on a batch of {len(images)} in eval mode ({found})")
    cause = "squeeze(), which also removes a batch axis of size 1; use flatten(1), or name the axis"
    raise SpecError(_PATH, f"it fails on a batch of one ({found}). The likely cause is {cause}")


def _mixing_cause(network: nn.Module) -> str:
    """Names the first standard layer that works across the batch, or else the usual causes."""
    for path, layer in network.named_modules():
        name = f"{path.partition('.')[2]} ({type(layer).__name__})"
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            if not layer.track_running_stats:
                return (
                    f"{name}, a batch norm without running statistics; set track_running_stats=True"
                )
            if layer.training:
                return f"{name}, a batch norm that stays in training mode after eval()"
        if isinstance(layer, nn.Softmax | nn.LogSoftmax) and layer.dim == 0:
            return f"{name}, a softmax over the batch; its dim should not be 0"
        if isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and not layer.batch_first:
            return f"{name}, which takes the first axis for the sequence; set batch_first=True"
    return (
        "a mean, deviation, maximum or softmax over the batch (dim=0, or no dim), batch norm with "
        "training=True, or a reshape that mixes images"
    )
