"""A run's model on disk: safetensors weights, and a JSON card that says how to use them."""

import torch

from orchestrator.data.dataset import Split
from orchestrator.data.feed import Feed
from orchestrator.data.scaling import PixelScaler
from orchestrator.errors import InputError
from orchestrator.models.blueprint import draw_up
from orchestrator.models.network import build_network
from orchestrator.runs.files import read_record, write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import ModelCard, Scores
from orchestrator.runs.tensors import read_tensors, write_tensors
from orchestrator.spec.root import Spec
from orchestrator.training.checkpoints import Tensors
from orchestrator.training.evaluation import score
from orchestrator.training.hardware import keep_freed_memory
from orchestrator.training.team import Team


def store_model(folder: RunFolder, spec: Spec, weights: Tensors) -> None:
    data = folder.manifest().outline.data
    card = ModelCard(
        model=spec.model,
        shape=data.shape,
        classes=data.classes,
        scaling=spec.data.scaling,
        mean=data.mean,
        std=data.std,
    )
    write_tensors(folder.weights_file, weights, {"format": "pt"})
    write_record(folder.card_file, card)


class StoredModel:
    def __init__(self, folder: RunFolder, device: torch.device) -> None:
        card = read_record(folder.card_file, ModelCard)
        if card is None:
            raise InputError(f"{folder.path} has no model, as it has not finished")
        keep_freed_memory()
        self.card, self.device = card, device
        self.scaler = PixelScaler(card.scaling, card.mean, card.std)
        self.blueprint = draw_up(card.model, card.shape, len(card.classes))
        self.network = build_network(self.blueprint, device)
        self.network.load_state_dict(read_tensors(folder.weights_file)[0])

    def evaluate(self, split: Split) -> Scores:
        feed = Feed(split, self.scaler, self.device, rank=0, workers=1)
        return score(self.network, self.blueprint, feed, Team(self.device))
