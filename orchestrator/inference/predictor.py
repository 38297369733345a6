"""A run's model on disk: safetensors weights, and a JSON card that says how to use them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.data.dataset import Split
from orchestrator.data.loader import BatchLoader
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.hardware import exact_kernels, keep_freed_memory
from orchestrator.errors import InputError
from orchestrator.models.build import build_network
from orchestrator.models.classifier import Classifier
from orchestrator.models.parameters import load_weights
from orchestrator.models.planning import plan_model
from orchestrator.models.traced import Adapter
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Member, ModelCard
from orchestrator.runs.records.training import Scores
from orchestrator.runs.results import best_saved_trial, spec_of_trial
from orchestrator.runs.trust import require_trusted
from orchestrator.spec.root import Spec
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import Location
from orchestrator.training.checkpoints import Checkpoint, Tensors, read_tensors, write_tensors
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.evaluation import score


class SavedModel(NamedTuple):
    """All that is needed to build a model, and the file that its weights were read from."""

    card: ModelCard
    weights: Tensors
    file: Location


def store_model(folder: RunFolder, members: Sequence[tuple[Spec, Tensors]]) -> None:
    """Writes one network, or the several of an ensemble, as the run's final model."""
    card, weights = _combine(folder, members)
    write_tensors(folder.weights_file, weights, {"format": "pt"})
    write_record(folder.card_file, card)


def read_final_model(folder: RunFolder) -> SavedModel:
    """Reads what `store_model` wrote."""
    card = read_record(folder.card_file, ModelCard)
    if card is None:
        raise InputError(f"{folder.path} has no model, as it has not saved any weights")
    return SavedModel(card, read_tensors(folder.weights_file)[0], folder.weights_file)


def read_best_model(folder: RunFolder) -> SavedModel:
    """Reads the model that the run's result describes, and changes nothing in the run.

    Until a run finishes, that model is in its checkpoint or in its best trial. The final model is
    either missing then, or is from before the run was extended.
    """
    result, spec = folder.stored_result(), folder.spec
    if result and result.status == "finished" and folder.card_file.exists():
        return read_final_model(folder)
    if (file := folder.checkpoint_file).exists():
        return SavedModel(*_combine(folder, [(spec, Checkpoint.load(file).best_weights)]), file)
    while trial := best_saved_trial(folder, folder.trials()):
        file = folder.trial(trial.id).weights_file
        try:
            member = spec_of_trial(spec, trial), read_tensors(file)[0]
            return SavedModel(*_combine(folder, [member]), file)
        except InputError:
            # A running search deletes these weights as soon as another trial does better.
            if file.exists():
                raise
    return read_final_model(folder)


def _combine(
    folder: RunFolder, members: Sequence[tuple[Spec, Tensors]]
) -> tuple[ModelCard, Tensors]:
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
    return card, tensors


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Predictor:
    """A run's best model, built on a device. It is refused if its code is not trusted.

    The process that has just trained the model passes it as `trained`. That skips the check, which
    was made when the run was launched, and which a cluster's worker could not make.
    """

    def __init__(
        self, folder: RunFolder, device: torch.device, trained: SavedModel | None = None
    ) -> None:
        card, weights, file = trained or read_best_model(folder)
        if trained is None:
            require_trusted(folder.anchored(member.model) for member in card.members)
        keep_freed_memory()
        self.card, self.device, self.members = card, device, []
        model_plans = []
        for member in card.members:
            model_plan = plan_model(folder.anchored(member.model), card.shape, len(card.classes))
            scaler = PixelScaler(member.scaling, card.mean, card.std, model_plan.pretraining)
            self.members.append((scaler, build_network(model_plan, device)))
            model_plans.append(model_plan)
        self.widest = max(model_plans, key=lambda each: each.widest)
        self.classifier = Classifier(self.members, card.test_augment).to(device).eval()
        try:
            load_weights(self.classifier.networks, weights)
        except RuntimeError:
            raise InputError(f"{file} does not fit its network any more") from None

    def evaluate(self, split: Split, members: int | None = None) -> Scores:
        """With `members`, only the first so many networks of an ensemble answer."""
        classifier = Classifier(self.members[:members], self.card.test_augment)
        return score(
            classifier,
            self.widest,
            BatchLoader(split, self.device),
            DistributedContext(self.device),
        )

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
