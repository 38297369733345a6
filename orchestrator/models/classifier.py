"""The whole way from pixels to an answer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from orchestrator.data.augment import views_of
from orchestrator.data.scaling import PixelScaler
from orchestrator.spec.data import View


class Classifier(nn.Module):
    """Averages the probabilities that each network gives to each view of an image."""

    def __init__(
        self, members: Sequence[tuple[PixelScaler, nn.Module]], views: Sequence[View]
    ) -> None:
        super().__init__()
        self.scalers = nn.ModuleList(scaler for scaler, _ in members)
        self.networks = nn.ModuleList(network for _, network in members)
        self.views = views

    def forward(self, pixels: Tensor) -> Tensor:
        """From float images of 0 to 255 (image, channel, height, width) to log-probabilities."""
        # An older run's module may squeeze away the batch axis of a single image.
        answers = [
            torch.atleast_2d(network(scaler(view))).log_softmax(dim=1)
            for view in views_of(pixels, self.views)
            for scaler, network in zip(self.scalers, self.networks, strict=True)
        ]
        return torch.stack(answers).logsumexp(dim=0) - math.log(len(answers))
