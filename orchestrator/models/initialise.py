"""First weights, chosen so that the signal neither fades nor swells on its way through."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from orchestrator.models.plan import ModelPlan, Node
from orchestrator.models.traced import make_foreign
from orchestrator.spec.model import Activation, BatchNorm, Init, Weighted

_SATURATING = {"tanh", "sigmoid"}


@torch.no_grad()
def initialise(network: nn.Module, model_plan: ModelPlan, seed: int) -> None:
    """Draws on the CPU, so that a seed gives the same weights on any device."""
    if not model_plan.nodes:
        pretrained = model_plan.pretraining is not None
        fresh, _ = make_foreign(model_plan, seed, with_weights=pretrained)
        network.load_state_dict(fresh.state_dict())
        return
    generator = torch.Generator().manual_seed(seed)
    modules = {name.rpartition(".")[2]: module for name, module in network.named_modules()}
    for node, init in choose_inits(model_plan.nodes, model_plan.model.init):
        weight = modules[node.name].get_parameter("weight")
        weight.copy_(_draw(init, weight.shape, generator))
        if isinstance(node.layer, Weighted) and node.layer.bias:
            bias = modules[node.name].get_parameter("bias")
            bound = 1 / math.sqrt(node.fan_in) if init == "pytorch" else 0.0
            bias.copy_(torch.empty(bias.shape).uniform_(-bound, bound, generator=generator))
    for node in model_plan.walk():
        if node.branch and model_plan.model.init == "auto":
            # A residual block starts as its shortcut, so depth does not swell the signal.
            last = node.branch[-1].layer
            if isinstance(last, BatchNorm) or (isinstance(last, Weighted) and last.init is None):
                modules[node.branch[-1].name].get_parameter("weight").zero_()


def choose_inits(nodes: list[Node], default: Init) -> Iterator[tuple[Node, Init]]:
    for index, node in enumerate(nodes):
        yield from choose_inits(node.branch, default)
        yield from choose_inits(node.shortcut, default)
        if isinstance(node.layer, Weighted):
            init = node.layer.init or default
            yield node, _suited_to(nodes[index + 1 :]) if init == "auto" else init


def _suited_to(following: list[Node]) -> Init:
    for node in following:
        if isinstance(node.layer, Activation):
            return "glorot" if node.layer.name in _SATURATING else "he"
        if isinstance(node.layer, Weighted) or node.branch:
            break
    return "lecun"


def _draw(init: Init, shape: torch.Size, generator: torch.Generator) -> Tensor:
    weight = torch.empty(shape)
    match init:
        case "he":
            return nn.init.kaiming_normal_(weight, generator=generator)
        case "he_uniform":
            return nn.init.kaiming_uniform_(weight, generator=generator)
        case "glorot":
            return nn.init.xavier_uniform_(weight, generator=generator)
        case "glorot_normal":
            return nn.init.xavier_normal_(weight, generator=generator)
        case "pytorch":
            return nn.init.kaiming_uniform_(weight, a=math.sqrt(5), generator=generator)
        case _:
            return nn.init.kaiming_normal_(weight, nonlinearity="linear", generator=generator)
