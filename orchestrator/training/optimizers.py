"""Updates the weights with PyTorch's fused optimizer kernels, and keeps their moving average.

A new optimizer is a `_Rule` and a case in `_make_rules`.

The rules call the functions behind `torch.optim`'s classes. The classes import the compiler, which
adds over a second to every start, and make their state lazily, which a CUDA graph and a skipped
fp16 step both trip over.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from itertools import compress
from typing import Any, Generic, TypeVar, assert_never

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd
from torch.optim.swa_utils import get_ema_multi_avg_fn

from orchestrator.models.blocks import parameter_depths
from orchestrator.models.parameters import decayed_parameters, head_matrices
from orchestrator.spec.train import Adam, AdamOptions, AdamW, Muon, Optimizer, Sgd

# The quintic iteration of Jordan et al.'s Muon, which drives singular values towards 1.
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# Scaled to the typical size of an AdamW update, Muon can share AdamW's lr and weight decay.
_ADAM_UPDATE_SIZE = 0.2

Options = TypeVar("Options")


class _Rule(ABC, Generic[Options]):
    """One optimizer's update, for a group of parameters that share a weight decay."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float, spec: Options) -> None:
        self.names, self.weights = list(parameters), list(parameters.values())
        self.decay, self.spec = decay, spec
        self.state: dict[str, Tensor] = {}

    def new_state(self, kind: str, *, is_scalar: bool = False) -> list[Tensor]:
        """Return a zero tensor for each parameter, which checkpoints then save and restore."""
        tensors = [w.new_zeros(()) if is_scalar else torch.zeros_like(w) for w in self.weights]
        self.state |= {f"{name}.{kind}": t for name, t in zip(self.names, tensors, strict=True)}
        return tensors

    def with_gradients(self, *states: Sequence[Any]) -> list[list[Any]]:
        """Return the weights, gradients and `states`, leaving out frozen or unused weights."""
        columns: list[Sequence[Any]] = [self.weights, [w.grad for w in self.weights], *states]
        has_one = [gradient is not None for gradient in columns[1]]
        return [list(compress(column, has_one)) for column in columns]

    @abstractmethod
    def step(self, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Update as `FusedOptimizer.step` says, in place and without waiting for the device."""


class _SgdRule(_Rule[Sgd]):
    def __init__(self, parameters: Mapping[str, Tensor], decay: float, spec: Sgd) -> None:
        super().__init__(parameters, decay, spec)
        self.velocities = self.new_state("velocity") if spec.momentum else [None] * len(parameters)

    def step(self, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        weights, gradients, velocities = self.with_gradients(self.velocities)
        sgd(
            weights,
            gradients,
            velocities,
            fused=True,
            grad_scale=grad_scale,
            found_inf=found_inf,
            maximize=False,
            lr=lr,
            weight_decay=self.decay,
            momentum=self.spec.momentum,
            nesterov=self.spec.nesterov,
            dampening=0,
        )


class _AdamRule(_Rule[AdamOptions]):
    def __init__(self, parameters: Mapping[str, Tensor], decay: float, spec: AdamOptions) -> None:
        super().__init__(parameters, decay, spec)
        self.means, self.squares = self.new_state("mean"), self.new_state("square")
        self.steps = self.new_state("steps", is_scalar=True)

    def step(self, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        weights, gradients, *states = self.with_gradients(self.means, self.squares, self.steps)
        adam(
            weights,
            gradients,
            states[0],
            states[1],
            [],
            states[2],
            fused=True,
            grad_scale=grad_scale,
            found_inf=found_inf,
            maximize=False,
            lr=lr,
            weight_decay=self.decay,
            decoupled_weight_decay=not isinstance(self.spec, Adam),
            beta1=self.spec.betas[0],
            beta2=self.spec.betas[1],
            eps=self.spec.eps,
            amsgrad=False,
        )


class _MuonRule(_Rule[Muon]):
    """`torch.optim.Muon` takes no convolutions, and cannot be captured."""

    def __init__(self, parameters: Mapping[str, Tensor], spec: Muon, dtype: torch.dtype) -> None:
        super().__init__(parameters, spec.weight_decay, spec)
        self.velocities = self.new_state("velocity")
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32

    def step(self, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        if found_inf is not None:
            lr = lr * (1 - found_inf)
        each = zip(*self.with_gradients(self.velocities), strict=True)
        for weight, gradient, velocity in each:
            if grad_scale is not None:
                gradient = gradient / grad_scale
            if found_inf is not None:
                gradient = torch.where(found_inf.bool(), velocity, gradient)
            velocity.lerp_(gradient, 1 - self.spec.momentum)
            matrix = gradient.lerp(velocity, self.spec.momentum).flatten(1)
            update = _orthogonalised(matrix, self.dtype).reshape(weight.shape)
            size = _ADAM_UPDATE_SIZE * max(matrix.shape) ** 0.5
            weight.mul_(1 - lr * self.decay).addcmul_(update, lr, value=-size)


def _orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T, dtype).T
    matrix = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for linear, cubic, quintic in _NEWTON_SCHULZ:
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class FusedOptimizer:
    """Updates a model's trainable parameters, in up to three groups for each learning rate.

    Only weight matrices are decayed. Muon updates those of them that are not in `heads`, the layers
    that give the class scores, and leaves all other parameters to AdamW. With a `layer_decay`,
    each block's learning rate is that fraction of the next block's.
    """

    def __init__(
        self,
        spec: Optimizer,
        model: nn.Module,
        heads: Sequence[str],
        dtype: torch.dtype,
        layer_decay: float = 1,
    ) -> None:
        # The lr is a tensor, so that a captured step reads its current value.
        self.lr = torch.zeros((), device=next(model.parameters()).device)
        depths = parameter_depths(model, heads) if layer_decay < 1 else {}
        by_scale: dict[float, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                by_scale[layer_decay ** depths.get(name, 0)][name] = parameter
        decayed, last = set(decayed_parameters(model)), head_matrices(model, heads)
        self.rules = [
            (scale, rule)
            for scale, parameters in by_scale.items()
            for rule in _make_rules(spec, parameters, decayed, last, dtype)
        ]
        self.state = {name: each for _, rule in self.rules for name, each in rule.state.items()}

    def new_state(self, stored: Collection[str]) -> set[str]:
        """Name the state that a checkpoint may lack, and that then starts from zero.

        A parameter that was frozen has none. Earlier releases also divided the parameters
        differently between Muon and AdamW, so one that has moved has the other rule's.
        """
        splits = [name.rpartition(".") for name in stored if not name.endswith(".average")]
        trained, kinds = {each[0] for each in splits}, {each[2] for each in splits}
        is_muon = any(isinstance(rule, _MuonRule) for _, rule in self.rules)
        if is_muon and {"velocity", "mean"} <= kinds:
            return set(self.state).difference(stored)
        return {name for name in self.state if name.rpartition(".")[0] not in trained}

    @torch.no_grad()
    def step(self, grad_scale: Tensor | None = None, found_inf: Tensor | None = None) -> None:
        """Update with the gradients divided by `grad_scale`, unless `found_inf` is 1."""
        for scale, rule in self.rules:
            rule.step(self.lr if scale == 1 else self.lr * scale, grad_scale, found_inf)


def _make_rules(
    spec: Optimizer,
    parameters: Mapping[str, Tensor],
    decayed: Collection[str],
    head: Collection[str],
    dtype: torch.dtype,
) -> list[_Rule[Any]]:
    """Divide parameters that share a learning rate among the rules of an optimizer."""
    others = dict(parameters)
    matrices = {name: others.pop(name) for name in parameters if name in decayed}

    def groups() -> list[tuple[dict[str, Tensor], float]]:
        # Without weight decay, one group saves a kernel launch.
        both = [(matrices, spec.weight_decay), (others, 0.0)]
        return [
            each for each in (both if spec.weight_decay else [(matrices | others, 0.0)]) if each[0]
        ]

    match spec:
        case Sgd():
            return [_SgdRule(*group, spec) for group in groups()]
        case Adam() | AdamW():
            return [_AdamRule(*group, spec) for group in groups()]
        case Muon():
            hidden = {name: matrices.pop(name) for name in list(matrices) if name not in head}
            return [_MuonRule(hidden, spec, dtype), *(_AdamRule(*each, spec) for each in groups())]
        case _:
            assert_never(spec)


class WeightAverage:
    """Keeps an exponential moving average of a model's weights in `model`, a copy of it."""

    def __init__(self, model: nn.Module, decay: float, ramp_steps: int = 10) -> None:
        self.model = deepcopy(model).requires_grad_(False)
        self.decay, self.ramp_steps = decay, ramp_steps
        # Batch norm's running statistics are averaged too, so that they suit these weights.
        self.state, self.latest = _floats(self.model), list(_floats(model).values())

    def update(self, step: int) -> None:
        """Blend in the latest weights, more of them early on, so that the random start fades."""
        decay = min(self.decay, step / (step + self.ramp_steps))
        get_ema_multi_avg_fn(decay)(list(self.state.values()), self.latest, None)


def _floats(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.state_dict().items() if each.is_floating_point()}
