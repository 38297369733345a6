"""Stores a run's model as safetensors weights and a JSON model card, and predicts with it."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Split
from orchestrator.data.images import Pixels
from orchestrator.data.loader import BatchLoader
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.hardware import get_device
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.devices.threads import limited_threads
from orchestrator.errors import InputError
from orchestrator.inference.answers import Answers
from orchestrator.inference.base import BasePredictor, require_top
from orchestrator.inference.chunks import (
    Chunk,
    ChunkResult,
)
from orchestrator.inference.unfamiliar import PREFIX, UnfamiliarDetector, as_features, head_inputs
from orchestrator.models.build import AveragingModel, build_network
from orchestrator.models.custom import read_code
from orchestrator.models.parameters import load_weights
from orchestrator.models.plan import plan_model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import EnsembleMember, ModelCard
from orchestrator.runs.records.training import Scores
from orchestrator.runs.results import best_saved_trial, spec_of_trial
from orchestrator.runs.trust import require_trusted
from orchestrator.spec.root import Spec
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import Location
from orchestrator.tasks import task_for_prediction
from orchestrator.training.checkpoints import Checkpoint, Tensors, read_tensors, write_tensors
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.evaluation import score


class SavedModel(NamedTuple):
    """All that is needed to build a model, and the file that its weights were read from."""

    card: ModelCard
    weights: Tensors
    file: Location


Members = Sequence[tuple[Spec, Tensors]]


class BatchOutputs(NamedTuple):
    """The model's raw outputs for a batch, and then the fields of `Answers`, on its device."""

    raw: Tensor
    values: Tensor
    labels: Tensor
    unfamiliar: Tensor

    def answers(self) -> Answers:
        """Copy the answers to the host."""
        return Answers(*(each.cpu().numpy() for each in self[1:]))


def store_model(model: SavedModel, folder: RunFolder) -> None:
    """Write one network, or the several of an ensemble, as the run's final model."""
    write_tensors(folder.weights_file, model.weights, {"format": "pt"})
    write_record(folder.card_file, model.card)


def read_final_model(folder: RunFolder) -> SavedModel:
    """Read what `store_model` wrote."""
    card = read_record(folder.card_file, ModelCard)
    if card is None:
        raise InputError(f"{folder.path} has no model, as it has not saved any weights")
    return SavedModel(card, read_tensors(folder.weights_file)[0], folder.weights_file)


def read_best_model(folder: RunFolder) -> SavedModel:
    """Read the model that the run's result describes, and change nothing in the run.

    Until a run finishes, that model is in its checkpoint or in its best trial. The final model is
    either missing then, or is from before the run was extended.
    """
    spec = folder.spec
    if folder.has_final_model:
        return read_final_model(folder)
    if (file := folder.checkpoint_file).exists():
        checkpoint = Checkpoint.load(file)
        return combine(
            folder, [(spec, checkpoint.best_weights)], checkpoint.history.validation, file
        )
    while trial := best_saved_trial(folder, folder.trials()):
        file = folder.trial(trial.id).weights_file
        try:
            member = spec_of_trial(spec, trial), read_tensors(file)[0]
            return combine(folder, [member], trial.history.validation, file)
        except InputError:
            # A running search deletes these weights as soon as another trial does better.
            if file.exists():
                raise
    return read_final_model(folder)


def combine(
    folder: RunFolder, members: Members, validation: Scores | None, file: Location
) -> SavedModel:
    """Make one model of the members. Their `validation` scores give any tags their thresholds."""
    data = folder.manifest().outline.data
    card = ModelCard(
        task=data.task,
        shape=data.shape,
        classes=data.classes,
        thresholds=validation.thresholds if validation else None,
        target_scaling=data.target_scaling,
        mean=data.mean,
        std=data.std,
        resize=folder.spec.data.resize,
        test_augment=folder.spec.data.test_augment,
        members=[
            EnsembleMember(
                model=folder.relative(spec.model), scaling=spec.data.scaling, fold=spec.data.fold
            )
            for spec, _ in members
        ],
    )
    tensors = {
        f"{index}.{name}": tensor
        for index, (_, weights) in enumerate(members)
        for name, tensor in weights.items()
    }
    return SavedModel(card, tensors, file)


def prediction_files(
    folder: RunFolder, top: int, trusted: Collection[str] | None
) -> dict[str, bytes]:
    """Return the files of a run that has nothing but what `predict` needs of this one.

    They hold the model that is best now, so workers agree even if the run is still training.
    A request that no worker could serve is refused here. `trusted` is None if any code may run.
    """
    card, weights, _ = read_best_model(folder)
    require_top(card, top)
    if trusted is not None:
        require_trusted((folder.absolute(member.model) for member in card.members), trusted)
    files = {file.name: file.read_bytes() for file in (folder.manifest_file, folder.spec_file)}
    members = []
    for member in card.members:
        model = folder.relative(member.model)  # An edited card could name a file anywhere.
        members.append(member.model_copy(update={"model": model}))
        if model.module:
            files[model.module_file] = read_code(folder.absolute(member.model))
    card_json = card.model_copy(update={"members": members}).model_dump_json()
    return files | {
        folder.card_file.name: card_json.encode(),
        folder.weights_file.name: safetensors.torch.save(dict(weights)),
    }


def weights_digest(files: Mapping[str, bytes]) -> str:
    """Identify the model in what `prediction_files` returned."""
    return hashlib.sha256(files[RunFolder(Path()).weights_file.name]).hexdigest()


class Predictor(BasePredictor):
    """A run's best model, built in PyTorch on a device, from its model card and its weights.

    It is refused if its code is not trusted. A worker, or the process that has just trained it,
    passes it as `trained` to skip that check, which was made at launch and which a cluster's node
    could not make.
    """

    def __init__(
        self, folder: RunFolder, device: torch.device, trained: SavedModel | None = None
    ) -> None:
        card = (saved := trained or read_best_model(folder)).card
        if trained is None:
            require_trusted(folder.absolute(member.model) for member in card.members)
        self.folder, self.device, self.summary = folder, device, folder.manifest().outline.data
        self.plans = [
            plan_model(folder.absolute(member.model), card.shape, len(card.classes))
            for member in card.members
        ]
        self.members = [
            (
                PixelScaler(member.scaling, card.mean, card.std, plan.pretraining),
                build_network(plan, device),
            )
            for member, plan in zip(card.members, self.plans, strict=True)
        ]
        self.load(saved)

    def load(self, saved: SavedModel) -> None:
        """Take on another card and weights for the same networks, or for the first few of them."""
        self.card, weights, file = saved
        del self.plans[len(self.card.members) :], self.members[len(self.card.members) :]
        self.task = task_for_prediction(self.card, self.folder.spec.train.chosen_metric)
        widest = max(plan.widest for plan in self.plans)
        self.batch_size = get_device(self.device).evaluation_batch_size(widest)
        self.model = AveragingModel(self.members, self.card.test_augment, self.task)
        self.model.to(self.device).eval()
        self.detector = UnfamiliarDetector(self.summary, weights).to(self.device)
        own = {name: each for name, each in weights.items() if not name.startswith(PREFIX)}
        try:
            load_weights(self.model.networks, own)
        except RuntimeError:
            raise InputError(f"{file} does not fit its network any more") from None

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the task's outputs for floats of 0 to 255 (image, channel, height, width)."""
        with get_device(self.device).exact_kernels(autotune=False):
            return self.task.activation(self.model(pixels))

    @torch.no_grad()
    @limited_threads()
    def answer(self, images: Pixels) -> Answers:
        device = get_device(self.device)
        pixels = device.upload(torch.from_numpy(images)).permute(0, 3, 1, 2).float()
        with device.exact_kernels(autotune=False):
            return self.outputs(pixels).answers()

    def outputs(self, pixels: Tensor) -> BatchOutputs:
        """Run the model and the detector of unfamiliar images, in a way that can be traced."""
        raw, features = self.with_features(pixels, self.model)
        values = self.task.activation(raw)
        return BatchOutputs(raw, values, self.task.decide(values), self.detector(pixels, features))

    def with_features(self, inputs: Tensor, model: nn.Module) -> tuple[Tensor, Tensor]:
        """Run a `model` that is made of these networks, and add the first one's features."""
        with head_inputs(self.members[0][1], self.plans[0]) as found:
            outputs = model(inputs)
        return outputs, as_features(found, outputs)

    @keep_freed_memory()
    def predict_chunk(self, chunk: Chunk, top: int, overrides: Mapping[str, Any]) -> ChunkResult:
        return super().predict_chunk(chunk, top, overrides)

    @limited_threads()
    @keep_freed_memory()
    def evaluate(self, split: Split, members: int | None = None) -> Scores:
        """Score the model on a split, or score only the first so many `members` of an ensemble."""
        model = AveragingModel(self.members[:members], self.card.test_augment, self.task)
        batches = BatchLoader(split, self.device).in_order(self.batch_size)
        return score(model, batches, self.task, DistributedContext(self.device))

    @limited_threads()
    @keep_freed_memory()
    def evaluate_each(
        self, split: Split, on_batch: Callable[[BatchOutputs, Tensor], object]
    ) -> Scores:
        """Score the model on a split, and give `on_batch` each batch's outputs and labels."""
        metrics, context = self.task.metrics(self.device), DistributedContext(self.device)
        with torch.no_grad(), get_device(self.device).exact_kernels(autotune=False):
            for pixels, labels in BatchLoader(split, self.device).in_order(self.batch_size):
                metrics.update((outputs := self.outputs(pixels)).raw, labels)
                on_batch(outputs, labels)
        return metrics.compute(context.all_reduce, context.all_gather)

    def evaluate_and_mark(self, split: Split) -> tuple[Scores, list[bool]]:
        """Score the model on a split, and say in the same pass which images are unfamiliar."""
        marks: list[bool] = []
        scores = self.evaluate_each(split, lambda found, _: marks.extend(found.unfamiliar.tolist()))
        return scores, marks
