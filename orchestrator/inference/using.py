"""Labels for new images, and scores on labelled ones."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.audit import class_name
from orchestrator.data.cache import load_decoded
from orchestrator.data.dataset import Split, dataset_of, split_up
from orchestrator.data.decoding import decode
from orchestrator.data.images import Part, Pixels
from orchestrator.data.pictures import Unreadable
from orchestrator.data.sources.reading import guess_data, read_own
from orchestrator.errors import InputError, UnreadableError, some_of
from orchestrator.inference.inputs import reading_options
from orchestrator.inference.stored import StoredModel
from orchestrator.locations import Location
from orchestrator.runs.answers import Answer, Prediction
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import Scores
from orchestrator.spec.data import DataSpec
from orchestrator.training.evaluation import evaluation_batch, score_batches
from orchestrator.training.team import Team


class _Stream:
    """Batches of decoded images with their positions. It notes the pictures that cannot be read."""

    def __init__(self, model: StoredModel, parts: Sequence[tuple[Part, DataSpec]]) -> None:
        self.model, self.parts = model, parts
        self.names = [
            name.encode(errors="replace").decode() for part, _ in parts for name in part.names
        ]
        self.problems: dict[str, str] = {}

    def __iter__(self) -> Iterator[tuple[Tensor, list[int]]]:
        card, size = self.model.card, evaluation_batch(self.model.widest, self.model.device)
        blocks: list[Pixels] = []
        positions: list[int] = []
        seen = 0
        for part, data in self.parts:
            for block in decode(
                [part], card.shape, data.model_copy(update={"resize": card.resize})
            ):
                if isinstance(block, Unreadable):
                    self.problems[self.names[seen]], seen = block.reason, seen + 1
                    continue
                blocks.append(block)
                positions += range(seen, seen := seen + len(block))
                if len(positions) >= size:
                    yield from self._batches(blocks, positions, size)
                    blocks, positions = [], []
        if blocks:
            yield from self._batches(blocks, positions, size)

    def _batches(
        self, blocks: list[Pixels], positions: list[int], size: int
    ) -> Iterator[tuple[Tensor, list[int]]]:
        images = torch.from_numpy(np.concatenate(blocks)).to(self.model.device).permute(0, 3, 1, 2)
        for first in range(0, len(positions), size):
            yield images[first : first + size].float(), positions[first : first + size]


def predict(
    model: StoredModel, parts: Sequence[tuple[Part, DataSpec]], top: int
) -> list[Prediction]:
    stream, classes, predictions = _Stream(model, parts), model.card.classes, []
    for pixels, positions in stream:
        best = model.probabilities(pixels).topk(min(max(top, 1), len(classes)))
        for position, shares, indices in zip(
            positions, best.values.tolist(), best.indices.tolist(), strict=True
        ):
            answers = list(map(Answer, (classes[index] for index in indices), shares))
            predictions.append(Prediction(stream.names[position], *answers[0], answers))
    if stream.problems:
        raise UnreadableError(stream.problems, predictions)
    return predictions


def evaluate(
    folder: RunFolder, model: StoredModel, path: Location | None, overrides: Mapping[str, Any]
) -> Scores:
    """Of data with splits, the test split counts, or else the validation split."""
    if not isinstance(path, Path | None):
        raise InputError(f"copy {path} to this machine to evaluate on it")
    if path is None:
        if overrides:
            raise InputError("--set says how other data is read; name that data after the run")
        return model.evaluate(dataset_of(folder).test)
    trained_on, guessed = folder.spec.data, guess_data(path)
    is_own = str(path.resolve()) == trained_on.path
    if is_own and (test := _own_test_split(folder, path)):
        return model.evaluate(test)
    parts = read_own(data := reading_options(trained_on, guessed, overrides)).parts
    if held_out := _held_out(parts):
        parts = held_out
    elif is_own:
        raise InputError(
            f"{path} has changed since the run trained on it, and has no test split; "
            f"leave it out to score the run's own test set"
        )
    elif _may_be_own(folder, data, parts) and (test := _own_test_split(folder, path)):
        return model.evaluate(test)
    labels = _label_numbers([label for part in parts for label in part.labels], model.card.classes)
    stream = _Stream(model, [(part, data) for part in parts])

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, positions in stream:
            yield pixels, labels[positions].to(model.device)
        if stream.problems and not (data.skip_unreadable and len(stream.problems) < len(labels)):
            raise UnreadableError(stream.problems, [])

    return score_batches(model.classifier, len(model.card.classes), batches(), Team(model.device))


def _held_out(parts: list[Part]) -> list[Part]:
    splits = ([part for part in parts if part.split == each] for each in ("test", "validation"))
    return next(filter(None, splits), [])


def _may_be_own(folder: RunFolder, data: DataSpec, parts: list[Part]) -> bool:
    """The run's own data may have been moved or copied. To be sure, it must be decoded."""
    counts, trained_on = folder.manifest().outline.data.class_counts, folder.spec.data
    used = sum(sum(counts[split]) for split in ("train", "validation"))
    return data.source == trained_on.source and sum(len(part.labels) for part in parts) >= used


def _own_test_split(folder: RunFolder, path: Path) -> Split | None:
    """If these are the images that the run began with, the rest of which it has seen."""
    data = folder.spec.data.model_copy(update={"path": str(path.resolve())})
    summary = folder.manifest().outline.data
    with suppress(InputError):
        if (decoded := load_decoded(data, summary.largest_side)).digest == summary.digest:
            return split_up(decoded, data).test
    return None


def _label_numbers(labels: list[str], classes: list[str]) -> Tensor:
    numbers = {name: index for index, name in enumerate(classes)}
    if not any(name.isdecimal() for name in classes):
        # Arrays often hold the classes' numbers and not their names.
        numbers |= {str(index): index for index in range(len(classes))}
    names = {label: class_name(label) for label in set(labels)}
    if unknown := sorted(set(names.values()) - numbers.keys()):
        listed = some_of([f"'{name}'" for name in unknown])
        raise InputError(f"the model does not know the classes {listed}; it has {some_of(classes)}")
    return torch.tensor([numbers[names[label]] for label in labels])
