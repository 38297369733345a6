"""The part of predicting that is the same for PyTorch and for ONNX Runtime.

It must not import PyTorch, because that import takes longer than most predictions do.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.data.images import Pixels
from orchestrator.errors import InputError
from orchestrator.inference.answers import Answers, as_predictions
from orchestrator.inference.chunks import Chunk, ChunkResult, joined
from orchestrator.inference.inputs import InputReader
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.predictions import AnyPrediction
from orchestrator.runs.records.run import ModelCard


class BasePredictor(ABC):
    """Decodes the inputs, runs a model on them in batches, and returns the predictions."""

    folder: RunFolder
    card: ModelCard
    batch_size: int

    @abstractmethod
    def answer(self, images: Pixels) -> Answers:
        """Run the model on one batch of decoded images (image, height, width, channel)."""

    @cached_property
    def reader(self) -> InputReader:
        """The reader of new files and arrays, which is loaded from the run on first use."""
        return InputReader(self.folder)

    def predict(
        self, chunks: Iterable[Chunk], top: int = 1, overrides: Mapping[str, Any] = {}
    ) -> list[AnyPrediction]:
        """Return each image's prediction. An `UnreadableError` holds the readable images'."""
        require_top(self.card, top)
        return joined(self.predict_chunk(chunk, top, overrides) for chunk in chunks)

    def predict_chunk(self, chunk: Chunk, top: int, overrides: Mapping[str, Any]) -> ChunkResult:
        """Label one chunk, in batches that do not depend on any other chunk."""
        problems: dict[str, str] = {}
        predictions: list[AnyPrediction] = []
        blocks = self.reader.read(chunk, overrides, problems)
        for names, images in _rebatched(blocks, self.batch_size):
            predictions += self.predict_images(names, images, top)
        return ChunkResult(predictions, problems)

    def predict_images(
        self, names: Sequence[str], images: Pixels, top: int = 1
    ) -> list[AnyPrediction]:
        """Label one batch of images, as `reader` decodes them."""
        return as_predictions(self.card, names, self.answer(images), top)


def require_top(card: ModelCard, top: int) -> None:
    """Refuse to list the likeliest classes of a model that has no classes."""
    if top > 1 and card.task != "multiclass":
        raise InputError(f"top is for classes; a {card.task} model gives all its outputs")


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
