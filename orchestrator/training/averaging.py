"""A running average of a model's weights."""

from copy import deepcopy

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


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
