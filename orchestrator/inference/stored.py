"""A run's model on disk: safetensors weights, and a JSON card that says how to use them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.data.dataset import Split
from orchestrator.data.feed import Feed
from orchestrator.data.scaling import PixelScaler
from orchestrator.errors import InputError
from orchestrator.models.classifier import Classifier
from orchestrator.models.drawing import draw_up
from orchestrator.models.foreign import Adapter
from orchestrator.models.network import build_network
from orchestrator.models.weights import load_weights
from orchestrator.runs.files import read_record, write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Member, ModelCard
from orchestrator.runs.records.training import Scores
from orchestrator.spec.root import Spec
from orchestrator.training.checkpoints import Tensors
from orchestrator.training.evaluation import score
from orchestrator.training.hardware import exact_kernels, keep_freed_memory
from orchestrator.training.team import Team
from orchestrator.training.tensors import read_tensors, write_tensors


def store_model(folder: RunFolder, members: Sequence[tuple[Spec, Tensors]]) -> None:
    """One network, or the several of an ensemble."""
    data = folder.manifest().outline.data
    card = ModelCard(
        shape=data.shape,
        classes=data.classes,
        mean=data.mean,
        std=data.std,
        resize=folder.spec.data.resize,
        test_augment=folder.spec.data.test_augment,
        members=[
            Member(model=folder.relative(spec.model), scaling=spec.data.scaling)
            for spec, _ in members
        ],
    )
    tensors = {
        f"{index}.{name}": tensor
        for index, (_, weights) in enumerate(members)
        for name, tensor in weights.items()
    }
    write_tensors(folder.weights_file, tensors, {"format": "pt"})
    write_record(folder.card_file, card)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class StoredModel:
    def __init__(self, folder: RunFolder, device: torch.device) -> None:
        card = read_record(folder.card_file, ModelCard)
        if card is None:
            raise InputError(f"{folder.path} has no model, as it has not finished")
        keep_freed_memory()
        self.card, self.device, self.members = card, device, []
        blueprints = []
        for member in card.members:
            blueprint = draw_up(folder.anchored(member.model), card.shape, len(card.classes))
            scaler = PixelScaler(member.scaling, card.mean, card.std, blueprint.pretraining)
            self.members.append((scaler, build_network(blueprint, device)))
            blueprints.append(blueprint)
        self.widest = max(blueprints, key=lambda each: each.widest)
        self.classifier = Classifier(self.members, card.test_augment).to(device).eval()
        try:
            load_weights(self.classifier.networks, read_tensors(folder.weights_file)[0])
        except RuntimeError:
            raise InputError(f"{folder.weights_file} does not fit its network any more") from None

    def evaluate(self, split: Split, members: int | None = None) -> Scores:
        """With `members`, only the first so many networks of an ensemble answer."""
        classifier = Classifier(self.members[:members], self.card.test_augment)
        return score(classifier, self.widest, Feed(split, self.device), Team(self.device))

    @torch.no_grad()
    def probabilities(self, pixels: Tensor) -> Tensor:
        with exact_kernels(tuned=False):
            log_probs: Tensor = self.classifier(pixels)
        return log_probs.exp()

    def in_plain_layout(self) -> Classifier:
        """For tracing, which would turn the strides of channels last into limits on the batch."""
        for module in self.classifier.modules():
            if isinstance(module, PixelScaler | Adapter):
                module.layout = torch.contiguous_format
        for weight in self.classifier.parameters():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        return self.classifier
