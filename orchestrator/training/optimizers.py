"""Optimizers on PyTorch's fused kernels.

They call the functions behind `torch.optim`'s classes. The classes import the compiler, which
adds over a second to every start, and make their state lazily, which a CUDA graph and a skipped
fp16 step both trip over.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from orchestrator.spec.train import Adam, AdamW, Optimizer, Sgd


class FusedOptimizer:
    def __init__(self, spec: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self.spec, self.parameters = spec, parameters
        # A tensor, so that a captured step reads the current rate.
        self.lr = torch.zeros((), device=next(iter(parameters.values())).device)
        self.state: dict[str, Tensor] = {}
        # Decay pulls weights towards zero; biases and norms' scales are left alone.
        decayed = [name for name, each in parameters.items() if spec.weight_decay and each.ndim > 1]
        spared = [name for name in parameters if name not in decayed]
        self.groups = [
            (decay, [parameters[name] for name in names], self._new_slots(names))
            for decay, names in ((spec.weight_decay, decayed), (0.0, spared))
            if names
        ]

    @torch.no_grad()
    def step(self, divisor: Tensor | None, skip: Tensor | None) -> None:
        """Updates with the gradients over `divisor`, unless `skip` is 1."""
        spec = self.spec
        for decay, weights, slots in self.groups:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            match spec:
                case Sgd():
                    sgd(
                        weights, gradients, list(slots["velocity"]) or [None] * len(weights),
                        fused=True, grad_scale=divisor, found_inf=skip, maximize=False,
                        lr=self.lr, weight_decay=decay,
                        momentum=spec.momentum, nesterov=spec.nesterov, dampening=0,
                    )  # fmt: skip
                case Adam() | AdamW():
                    adam(
                        weights, gradients, slots["mean"], slots["square"], [], slots["steps"],
                        fused=True, grad_scale=divisor, found_inf=skip, maximize=False,
                        lr=self.lr, weight_decay=decay, amsgrad=False, eps=spec.eps,
                        beta1=spec.betas[0], beta2=spec.betas[1],
                        decoupled_weight_decay=isinstance(spec, AdamW),
                    )  # fmt: skip

    def _new_slots(self, names: list[str]) -> dict[str, list[Tensor]]:
        kinds = ["velocity"] if isinstance(self.spec, Sgd) else ["mean", "square", "steps"]
        slots: dict[str, list[Tensor]] = {kind: [] for kind in kinds}
        if isinstance(self.spec, Sgd) and not self.spec.momentum:
            return slots
        for kind in kinds:
            for name in names:
                like = self.lr if kind == "steps" else self.parameters[name]
                self.state[f"{name}.{kind}"] = slot = torch.zeros_like(like, requires_grad=False)
                slots[kind].append(slot)
        return slots
