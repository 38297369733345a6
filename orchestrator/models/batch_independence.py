"""Checks that a user's module, in eval mode, answers from the image alone.

Otherwise a score or a prediction would change from one call to the next, or with the other images
in its batch.
"""

import torch
from torch import Tensor, nn

from orchestrator.errors import SpecError
from orchestrator.models.custom import PATH, blaming
from orchestrator.models.plan import ModelPlan

_IMAGES = 4
# A small network is run many times, which also catches a branch that is only rarely dropped.
_FEWEST_REPEATS, _MOST_REPEATS, _REPEATED_MULTIPLY_ADDS = 2, 50, 1e9
# Kernels round differently for each batch size. A real dependence is far above both limits.
_FRACTION_OF_SPREAD, _FRACTION_OF_SCORES = 1e-3, 1e-5
_NEARLY_ZERO = 1e-3


@torch.no_grad()
def probe_in_eval_mode(network: nn.Module, model_plan: ModelPlan) -> Tensor:
    """Returns the scores of a few random images, or raises `SpecError`. It alters the weights."""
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
            PATH,
            "its answers are random in eval mode: the same images got different scores. The likely "
            "cause is dropout or noise that ignores self.training; use nn.Dropout, or "
            "F.dropout(x, p, training=self.training)",
        )
    # Pairs come first: batch statistics fail outright on one image, which would hide the cause.
    for size in (2, 1):
        if differs(torch.cat([_scores(network, part, model_plan) for part in images.split(size)])):
            raise SpecError(
                PATH,
                "its answer for an image depends on the other images in the batch, in eval mode. "
                f"The likely cause is {_mixing_cause(network)}",
            )
    return scores


def _scores(network: nn.Module, images: Tensor, model_plan: ModelPlan) -> Tensor:
    try:
        with blaming(model_plan.model):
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
        raise SpecError(PATH, f"it fails on a batch of {len(images)} in eval mode ({found})")
    cause = "squeeze(), which also removes a batch axis of size 1; use flatten(1), or name the axis"
    raise SpecError(PATH, f"it fails on a batch of one ({found}). The likely cause is {cause}")


def _mixing_cause(network: nn.Module) -> str:
    return _mixing_layer(network) or (
        "a mean, deviation, maximum or softmax over the batch (dim=0, or no dim), batch norm with "
        "training=True, or a reshape that mixes images"
    )


def _mixing_layer(network: nn.Module) -> str | None:
    """Describes the first standard layer that is set up to work across the batch."""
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
    return None
