"""A run's model on disk: safetensors weights, and a JSON card that says how to use them."""

from collections.abc import Sequence

import torch

from orchestrator.data.dataset import Split
from orchestrator.data.feed import Feed
from orchestrator.data.scaling import PixelScaler
from orchestrator.errors import InputError
from orchestrator.models.blueprint import draw_up
from orchestrator.models.classifier import Classifier
from orchestrator.models.network import build_network
from orchestrator.runs.files import read_record, write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Member, ModelCard, Scores
from orchestrator.runs.tensors import read_tensors, write_tensors
from orchestrator.spec.root import Spec
from orchestrator.training.checkpoints import Tensors
from orchestrator.training.evaluation import score
from orchestrator.training.hardware import keep_freed_memory
from orchestrator.training.team import Team


def store_model(folder: RunFolder, members: Sequence[tuple[Spec, Tensors]]) -> None:
    """One network, or the several of an ensemble."""
    data = folder.manifest().outline.data
    card = ModelCard(
        shape=data.shape,
        classes=data.classes,
        mean=data.mean,
        std=data.std,
        test_augment=folder.spec.data.test_augment,
        members=[Member(model=spec.model, scaling=spec.data.scaling) for spec, _ in members],
    )
    tensors = {
        f"{index}.{name}": tensor
        for index, (_, weights) in enumerate(members)
        for name, tensor in weights.items()
    }
    write_tensors(folder.weights_file, tensors, {"format": "pt"})
    write_record(folder.card_file, card)


class StoredModel:
    def __init__(self, folder: RunFolder, device: torch.device) -> None:
        card = read_record(folder.card_file, ModelCard)
        if card is None:
            raise InputError(f"{folder.path} has no model, as it has not finished")
        keep_freed_memory()
        blueprints = [draw_up(each.model, card.shape, len(card.classes)) for each in card.members]
        scalers = [PixelScaler(each.scaling, card.mean, card.std) for each in card.members]
        networks = [build_network(blueprint, device) for blueprint in blueprints]
        self.device, self.widest = device, max(blueprints, key=lambda each: each.widest)
        self.classifier = Classifier(list(zip(scalers, networks, strict=True)), card.test_augment)
        self.classifier.to(device).networks.load_state_dict(read_tensors(folder.weights_file)[0])

    def evaluate(self, split: Split) -> Scores:
        return score(self.classifier, self.widest, Feed(split, self.device), Team(self.device))
