"""Optimizers on PyTorch's fused kernels.

They call the functions behind `torch.optim`'s classes. The classes import the compiler, which
adds over a second to every start, and make their state lazily, which a CUDA graph and a skipped
fp16 step both trip over.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from orchestrator.models.parameters import decayed_parameters, head_matrices
from orchestrator.spec.train import Adam, AdamOptions, Muon, Optimizer, Sgd

# The quintic iteration of Jordan et al.'s Muon, which drives singular values towards 1.
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# Scaled to the typical size of an AdamW update, Muon can share AdamW's rate and decay.
_ADAM_UPDATE_SIZE = 0.2


class _Rule(ABC):
    """One way of updating, for the parameters that share it."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self.names, self.weights, self.decay = list(parameters), list(parameters.values()), decay
        self.state: dict[str, Tensor] = {}

    def new_state(self, kind: str, *, is_scalar: bool = False) -> list[Tensor]:
        tensors = [w.new_zeros(()) if is_scalar else torch.zeros_like(w) for w in self.weights]
        self.state |= {f"{name}.{kind}": t for name, t in zip(self.names, tensors, strict=True)}
        return tensors

    def with_gradients(self, *states: Sequence[Any]) -> list[list[Any]]:
        """The weights, their gradients and their states, but for frozen or unused weights."""
        columns: list[Sequence[Any]] = [self.weights, [w.grad for w in self.weights], *states]
        has_one = [gradient is not None for gradient in columns[1]]
        return [list(compress(column, has_one)) for column in columns]

    @abstractmethod
    def step(self, lr: Tensor, divisor: Tensor | None, skip: Tensor | None) -> None: ...


class _SgdRule(_Rule):
    def __init__(self, parameters: Mapping[str, Tensor], decay: float, spec: Sgd) -> None:
        super().__init__(parameters, decay)
        self.spec = spec
        self.velocities = self.new_state("velocity") if spec.momentum else [None] * len(parameters)

    def step(self, lr: Tensor, divisor: Tensor | None, skip: Tensor | None) -> None:
        weights, gradients, velocities = self.with_gradients(self.velocities)
        sgd(
            weights, gradients, velocities,
            fused=True, grad_scale=divisor, found_inf=skip, maximize=False,
            lr=lr, weight_decay=self.decay,
            momentum=self.spec.momentum, nesterov=self.spec.nesterov, dampening=0,
        )  # fmt: skip


class _AdamRule(_Rule):
    def __init__(self, parameters: Mapping[str, Tensor], decay: float, spec: AdamOptions) -> None:
        super().__init__(parameters, decay)
        self.spec = spec
        self.means, self.squares = self.new_state("mean"), self.new_state("square")
        self.steps = self.new_state("steps", is_scalar=True)

    def step(self, lr: Tensor, divisor: Tensor | None, skip: Tensor | None) -> None:
        weights, gradients, *states = self.with_gradients(self.means, self.squares, self.steps)
        adam(
            weights, gradients, states[0], states[1], [], states[2],
            fused=True, grad_scale=divisor, found_inf=skip, maximize=False,
            lr=lr, weight_decay=self.decay, decoupled_weight_decay=not isinstance(self.spec, Adam),
            beta1=self.spec.betas[0], beta2=self.spec.betas[1], eps=self.spec.eps, amsgrad=False,
        )  # fmt: skip


class _MuonRule(_Rule):
    """`torch.optim.Muon` takes no convolutions, and cannot be captured."""

    def __init__(self, parameters: Mapping[str, Tensor], spec: Muon, dtype: torch.dtype) -> None:
        super().__init__(parameters, spec.weight_decay)
        self.momentum, self.velocities = spec.momentum, self.new_state("velocity")
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32

    def step(self, lr: Tensor, divisor: Tensor | None, skip: Tensor | None) -> None:
        if skip is not None:
            lr = lr * (1 - skip)
        each = zip(*self.with_gradients(self.velocities), strict=True)
        for weight, gradient, velocity in each:
            if divisor is not None:
                gradient = gradient / divisor
            if skip is not None:
                gradient = torch.where(skip.bool(), velocity, gradient)
            velocity.lerp_(gradient, 1 - self.momentum)
            matrix = gradient.lerp(velocity, self.momentum).flatten(1)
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
    """Updates a network's parameters in up to three groups.

    Only weight matrices are decayed. Muon updates those of them that are not in `heads`, the layers
    that give the class scores, and leaves all other parameters to AdamW.
    """

    def __init__(
        self, spec: Optimizer, network: nn.Module, heads: Sequence[str], dtype: torch.dtype
    ) -> None:
        spared: dict[str, Tensor] = dict(network.named_parameters())
        # A tensor, so that a captured step reads the current rate.
        self.lr = torch.zeros((), device=next(iter(spared.values())).device)
        self.rules: list[_Rule] = []
        matrices = {name: spared.pop(name) for name in decayed_parameters(network)}
        if isinstance(spec, Muon):
            last = head_matrices(network, heads)
            hidden = {name: matrices.pop(name) for name in list(matrices) if name not in last}
            self.rules.append(_MuonRule(hidden, spec, dtype))
        groups = [(matrices, spec.weight_decay), (spared, 0.0)]
        if not spec.weight_decay:
            groups = [(matrices | spared, 0.0)]  # One kernel launch, not two.
        for group, decay in groups:
            if group and isinstance(spec, Sgd):
                self.rules.append(_SgdRule(group, decay, spec))
            elif group and isinstance(spec, AdamOptions):
                self.rules.append(_AdamRule(group, decay, spec))
        self.state = {name: each for rule in self.rules for name, each in rule.state.items()}

    def regrouped_state(self, stored: Collection[str]) -> set[str]:
        """The state that a checkpoint lacks because its parameter was under Muon's other rule.

        Earlier releases divided the parameters differently between Muon and AdamW. A parameter that
        has moved starts its new state from zero, as at the start of a run.
        """
        kinds = {name.rpartition(".")[2] for name in stored}
        is_muon = any(isinstance(rule, _MuonRule) for rule in self.rules)
        if not is_muon or not {"velocity", "mean"} <= kinds:
            return set()
        return set(self.state).difference(stored)

    @torch.no_grad()
    def step(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        """Updates with the gradients over `divisor`, unless `skip` is 1."""
        for rule in self.rules:
            rule.step(self.lr, divisor, skip)
