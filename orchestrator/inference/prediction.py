"""Labels for new images."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from orchestrator.data.decoding import decode
from orchestrator.data.familiarity import are_unfamiliar
from orchestrator.data.images import Pixels
from orchestrator.data.pictures import Unreadable
from orchestrator.data.run_images import earlier_of
from orchestrator.errors import UnreadableError
from orchestrator.inference.inputs import Input, gather
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.answers import Answer, Prediction
from orchestrator.runs.folder import RunFolder
from orchestrator.training.evaluation import evaluation_batch


def predict(
    folder: RunFolder,
    model: Predictor,
    inputs: Input | Iterable[Input],
    top: int,
    overrides: Mapping[str, Any],
) -> list[Prediction]:
    """Reads the images as the training data was read, and gives the `top` classes of each."""
    summary, earlier, classes = (
        folder.manifest().outline.data,
        earlier_of(folder),
        model.card.classes,
    )
    parts = gather(inputs, folder.spec.data, summary, earlier, overrides)
    names = (name.encode(errors="replace").decode() for part, _ in parts for name in part.names)
    problems: dict[str, str] = {}
    decoded: list[str] = []

    def blocks() -> Iterator[Pixels]:
        for part, data in parts:
            for block in decode([part], summary.shape, data, earlier.reading):
                if isinstance(block, Unreadable):
                    problems[next(names)] = block.reason
                else:
                    decoded.extend(next(names) for _ in range(len(block)))
                    yield block

    predictions: list[Prediction] = []
    for images in _batches(blocks(), evaluation_batch(model.widest, model.device)):
        pixels = torch.from_numpy(images).to(model.device).permute(0, 3, 1, 2).float()
        best = model.probabilities(pixels).topk(min(max(top, 1), len(classes)))
        rows = best.values.tolist(), best.indices.tolist(), are_unfamiliar(images, summary).tolist()
        for shares, indices, unfamiliar in zip(*rows, strict=True):
            answers = list(map(Answer, (classes[index] for index in indices), shares))
            name = decoded[len(predictions)]
            predictions.append(Prediction(name, *answers[0], answers, unfamiliar))
    if problems:
        raise UnreadableError(problems, predictions)
    return predictions


def _batches(blocks: Iterable[Pixels], size: int) -> Iterator[Pixels]:
    """Joins small blocks of images, and cuts large ones."""
    waiting, count = [], 0
    for block in blocks:
        waiting.append(block)
        if (count := count + len(block)) >= size:
            yield from np.split(np.concatenate(waiting), range(size, count, size))
            waiting, count = [], 0
    if waiting:
        yield np.concatenate(waiting)
