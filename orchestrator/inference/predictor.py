"""Stores a run's model as safetensors weights and a JSON model card, and predicts with it."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from orchestrator.data.dataset import Split
from orchestrator.data.images import Pixels
from orchestrator.data.loader import BatchLoader
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.global_state import keep_freed_memory
from orchestrator.devices.hardware import get_device
from orchestrator.devices.threads import limited_threads
from orchestrator.errors import InputError
from orchestrator.inference.chunks import (
    Chunk,
    ChunkResult,
    Input,
    into_chunks,
    joined,
    list_inputs,
)
from orchestrator.inference.inputs import InputReader
from orchestrator.inference.unfamiliar import PREFIX, UnfamiliarDetector, as_features, head_inputs
from orchestrator.models.build import AveragingModel, build_network
from orchestrator.models.custom import read_code
from orchestrator.models.parameters import load_weights
from orchestrator.models.plan import plan_model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.predictions import AnyPrediction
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


class Answers(NamedTuple):
    """What a model gives for a batch of images."""

    values: Tensor
    """The calibrated probabilities, or a regression's numbers. `Task.decide` gives the labels."""
    unfamiliar: Tensor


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
    result, spec = folder.stored_result(), folder.spec
    if result and result.status == "finished" and folder.card_file.exists():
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


def require_top(card: ModelCard, top: int) -> None:
    """Refuse to list the likeliest classes of a model that has no classes."""
    if top > 1 and card.task != "multiclass":
        raise InputError(f"top is for classes; a {card.task} model gives all its outputs")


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


class Predictor:
    """A run's best model, built on a device from its model card and its weights.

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

    @cached_property
    def reader(self) -> InputReader:
        """The reader of new files and arrays, which is loaded from the run on first use."""
        return InputReader(self.folder)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the task's outputs for floats of 0 to 255 (image, channel, height, width)."""
        with get_device(self.device).exact_kernels(autotune=False):
            return self.task.activation(self.model(pixels))

    @torch.no_grad()
    def answer(self, pixels: Tensor) -> Answers:
        """Return the same, and which of the images are unfamiliar."""
        with get_device(self.device).exact_kernels(autotune=False):
            outputs, features = self.with_features(pixels, self.model)
            return Answers(self.task.activation(outputs), self.detector(pixels, features))

    def with_features(self, inputs: Tensor, model: nn.Module) -> tuple[Tensor, Tensor]:
        """Run a `model` that is made of these networks, and add the first one's features."""
        with head_inputs(self.members[0][1], self.plans[0]) as found:
            outputs = model(inputs)
        return outputs, as_features(found, outputs)

    def predict_images(
        self, names: Sequence[str], images: Pixels, top: int = 1
    ) -> list[AnyPrediction]:
        """Label one batch of images (image, height, width, channel), as `reader` decodes them."""
        uploaded = get_device(self.device).upload(torch.from_numpy(images))
        return self.predictions_from(names, self.answer(uploaded.permute(0, 3, 1, 2).float()), top)

    def predictions_from(
        self, names: Sequence[str], answers: Answers, top: int
    ) -> list[AnyPrediction]:
        """Turn the answers for a batch into a prediction for each image."""
        found = self.task.predictions(names, answers.values, self.card.classes, top)
        marked = zip(found, answers.unfamiliar.tolist(), strict=True)
        return [each._replace(unfamiliar=True) if mark else each for each, mark in marked]

    @limited_threads()
    @keep_freed_memory()
    def predict(
        self, inputs: Input | Iterable[Input], top: int = 1, overrides: Mapping[str, Any] = {}
    ) -> list[AnyPrediction]:
        """Return each image's prediction. An `UnreadableError` holds the readable images'."""
        require_top(self.card, top)
        chunks = into_chunks(list_inputs(inputs))
        return joined(self.predict_chunk(chunk, top, overrides) for chunk in chunks)

    @keep_freed_memory()
    def predict_chunk(self, chunk: Chunk, top: int, overrides: Mapping[str, Any]) -> ChunkResult:
        """Label one chunk, in batches that do not depend on any other chunk."""
        problems: dict[str, str] = {}
        predictions: list[AnyPrediction] = []
        blocks = self.reader.read(chunk, overrides, problems)
        for names, images in _rebatched(blocks, self.batch_size):
            predictions += self.predict_images(names, images, top)
        return ChunkResult(predictions, problems)

    @limited_threads()
    @keep_freed_memory()
    def evaluate(self, split: Split, members: int | None = None) -> Scores:
        """Score the model on a split, or score only the first so many `members` of an ensemble."""
        model = AveragingModel(self.members[:members], self.card.test_augment, self.task)
        batches = BatchLoader(split, self.device).in_order(self.batch_size)
        return score(model, batches, self.task, DistributedContext(self.device))

    @limited_threads()
    @keep_freed_memory()
    def evaluate_and_mark(self, split: Split) -> tuple[Scores, list[bool]]:
        """Score the model on a split, and say in the same pass which images are unfamiliar."""
        metrics, context = self.task.metrics(self.device), DistributedContext(self.device)
        unfamiliar: list[bool] = []
        with torch.no_grad(), get_device(self.device).exact_kernels(autotune=False):
            for pixels, labels in BatchLoader(split, self.device).in_order(self.batch_size):
                outputs, features = self.with_features(pixels, self.model)
                metrics.update(outputs, labels)
                unfamiliar += self.detector(pixels, features).tolist()
        return metrics.compute(context.all_reduce, context.all_gather), unfamiliar


def _rebatched(
    blocks: Iterable[tuple[list[str], Pixels]], size: int
) -> Iterator[tuple[list[str], Pixels]]:
    """Join small blocks of names and images, and cut large ones."""
    names, waiting = [], []
    for block_names, block in blocks:
        names += block_names
        waiting.append(block)
        if len(names) >= size:
            images = np.concatenate(waiting)
            for first in range(0, len(names), size):
                yield names[first : first + size], images[first : first + size]
            names, waiting = [], []
    if names:
        yield names, np.concatenate(waiting)
