"""Tells a network's weight matrices and its head from its other parameters.

Weight decay and Muon suit only the matrices that multiply a layer's input. A parameter's rank does
not identify those: a position table has two or three axes, and so may a layer scale.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

_MULTIPLYING = (nn.Linear, nn.modules.conv._ConvNd)
_NOT_MULTIPLYING = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
# PyTorch's own layers say `weight`, and a parametrized weight is stored as `original`.
_MATRIX_NAME = re.compile(r"weight|kernel|filter|proj|^original|^w(\d*|[qkvo]|_.*)$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"emb|token|pos|scale|gamma|bias", re.IGNORECASE)


def weight_matrices(network: nn.Module) -> dict[str, Tensor]:
    """Returns the weights of dense, convolution, attention and recurrent layers, by name."""
    matrices: dict[str, Tensor] = {}
    for name, parameter in network.named_parameters():
        layer, _, attribute = name.rpartition(".")
        if _is_matrix(network.get_submodule(layer), attribute, parameter):
            matrices[name] = parameter
    return matrices


def decayed_parameters(network: nn.Module) -> list[str]:
    """Names the weight matrices, but for those that any module's `no_weight_decay()` names."""
    patterns = list(_no_weight_decay(network))
    return [
        name
        for name in weight_matrices(network)
        if not any(fnmatchcase(name, pattern) for pattern in patterns)
    ]


def backbone_heads(network: Any, classes: int) -> list[str]:
    """Names the layers that give a backbone's class scores. A distilled network has two."""
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes
    }
    if not hasattr(network, "get_classifier"):
        return list(layers)[-1:]  # torchvision defines the head last.
    # Each of timm's two ways of naming the head misses a layer in some family.
    parts, names = map(_as_tuple, (network.get_classifier(), network.pretrained_cfg["classifier"]))
    inside = {layer for part in parts for layer in part.modules()}
    return [name for name, layer in layers.items() if layer in inside or name in names]


def module_heads(network: nn.Module, calls: Sequence[str], classes: int) -> list[str]:
    """Names the layers that give the class scores in a custom module, wherever it defines them.

    `calls` names the submodules in the order in which they returned during a forward pass. The head
    is the last one whose matrix has the size of the classes, and any that run beside it.
    """
    order = {name: index for index, name in enumerate(calls)}
    layers = [(_layer_of(name), matrix) for name, matrix in weight_matrices(network).items()]
    layers.sort(key=lambda layer: order.get(layer[0], -1))
    heads: list[str] = []
    for name, matrix in reversed(layers):
        # A layer of the user's own may multiply from either side.
        is_standard = isinstance(network.get_submodule(name), _MULTIPLYING)
        if classes in matrix.shape[: 1 if is_standard else 2]:
            heads.append(name)
            if matrix.shape[:2] == (classes, classes):
                break  # The layer before feeds this one, and only happens to have that width.
        elif heads:
            break
    return heads or [name for name, _ in layers[-1:]]


def head_matrices(network: nn.Module, heads: Sequence[str]) -> list[str]:
    """Names the weights of the `heads` layers. Without any, the last matrix is the head's."""
    names = list(weight_matrices(network))
    return [name for name in names if _layer_of(name) in heads] or names[-1:]


def _is_matrix(layer: nn.Module, attribute: str, parameter: Tensor) -> bool:
    if isinstance(layer, _MULTIPLYING) and attribute == "weight":
        return True
    if isinstance(layer, _NOT_MULTIPLYING) or sum(size > 1 for size in parameter.shape) < 2:
        return False
    return bool(_MATRIX_NAME.search(attribute)) and not _TABLE_NAME.search(attribute)


def _no_weight_decay(network: nn.Module) -> Iterator[str]:
    """Yields patterns of full names. A module may name a parameter, a submodule or a pattern."""
    for path, module in network.named_modules():
        prefix = f"{path}." if path else ""
        for name in _declared(module, "no_weight_decay"):
            yield from (f"{prefix}{name}", f"{prefix}{name}.*")
        for keyword in _declared(module, "no_weight_decay_keywords"):
            yield f"{prefix}*{keyword}*"


def _declared(module: nn.Module, attribute: str) -> Iterable[str]:
    names = getattr(module, attribute, None)
    return (names() if callable(names) else names) or ()


def _layer_of(parameter: str) -> str:
    """A parametrized weight is stored two modules below the layer that uses it."""
    return re.sub(r"(^|\.)(parametrizations\..*|[^.]*)$", "", parameter)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def load_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Loads stored weights into a network, or raises `RuntimeError` if they do not fit."""
    # A state dict also holds its modules' versions, without which some refuse to load.
    state = network.state_dict()
    state.clear()
    state.update(weights)
    network.load_state_dict(state)


def has_unused_parameters(network: nn.Module, images: Tensor) -> bool:
    """Says whether some trainable weights get no gradient. It leaves the network in eval mode."""
    trainable = [each for each in network.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(network.eval()(images).sum(), trainable, allow_unused=True)
    return any(each is None for each in gradients)
