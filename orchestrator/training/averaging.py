"""A running average of the weights, which is evaluated and kept in their place."""

from copy import deepcopy

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

_RAMP_STEPS = 10


class WeightAverage:
    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network, self.decay = deepcopy(network).requires_grad_(False), decay
        # Batch norm's running statistics are averaged too, so that they suit these weights.
        self.state, self.latest = _floats(self.network), list(_floats(network).values())

    def update(self, steps_done: int) -> None:
        # A short memory at first, or the random first weights would linger in a short run.
        decay = min(self.decay, steps_done / (steps_done + _RAMP_STEPS))
        get_ema_multi_avg_fn(decay)(list(self.state.values()), self.latest, None)


def _floats(network: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in network.state_dict().items() if each.is_floating_point()}
