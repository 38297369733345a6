"""A running average of a network's weights."""

from copy import deepcopy

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

_RAMP_STEPS = 10


class WeightAverage:
    def __init__(self, network: nn.Module) -> None:
        self.network = deepcopy(network).requires_grad_(False)
        # Batch norm's running statistics are averaged too, so that they suit these weights.
        self.state, self.latest = _floats(self.network), list(_floats(network).values())

    def update(self, decay: float) -> None:
        get_ema_multi_avg_fn(decay)(list(self.state.values()), self.latest, None)


def ramped(decay: float, steps_done: int) -> float:
    """A short memory at first, or the random first weights would linger in a short run."""
    return min(decay, steps_done / (steps_done + _RAMP_STEPS))


def _floats(network: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in network.state_dict().items() if each.is_floating_point()}
