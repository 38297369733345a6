"""Converts a run's model into the graph that `OnnxPredictor` runs, and checks that graph."""

import io
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.devices.global_state import GLOBAL_STATE_LOCK
from orchestrator.devices.threads import limited_threads
from orchestrator.errors import RunError, explain
from orchestrator.inference.answers import Answers
from orchestrator.inference.export import (
    CHECKED_BATCHES,
    TRACED_BATCH,
    quietly,
    require_fits_onnx,
    require_same_answers,
    use_plain_layout,
)
from orchestrator.inference.onnx_predictor import OnnxInfo, OnnxPredictor
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.records.run import ModelCard

_NAMES = {"input_names": ["images"], "output_names": list(Answers._fields)}


class _Answering(nn.Module):
    """A model from decoded images (image, height, width, channel) to the fields of `Answers`."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor, self.model, self.detector = predictor, predictor.model, predictor.detector
        use_plain_layout(self)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        _, values, labels, unfamiliar = self.predictor.outputs(images.permute(0, 3, 1, 2).float())
        return values, labels.clone(), unfamiliar  # A regression's labels are its values.


@limited_threads()
def convert(model: Predictor, threads: int | None) -> tuple[OnnxPredictor, OnnxInfo, bytes]:
    """Return a predictor that answers as `model` does, with its info and its graph.

    `model` is on the CPU, and its weights get a slower memory layout.

    Raises:
        OrchestratorError: The model cannot be converted, or its answers then differ.
    """
    require_fits_onnx(model)
    channels, height, width = model.card.shape
    size = max(*CHECKED_BATCHES, TRACED_BATCH), height, width, channels
    images = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    expected = model.answer(images)
    work = sum(plan.multiply_adds for plan in model.plans)
    info = OnnxInfo(card=model.card, batch_size=model.batch_size, multiply_adds=work)
    write = _exported if any(plan.model.module for plan in model.plans) else _traced
    try:
        # Tracing changes settings that a thread which is training relies on.
        with GLOBAL_STATE_LOCK, torch.no_grad():
            graph = write(_Answering(model).eval(), torch.from_numpy(images[:TRACED_BATCH]))
        converted = OnnxPredictor(model.folder, info, graph, threads)
        found = {count: converted.answer(images[:count]) for count in CHECKED_BATCHES}
    except Exception as error:  # The exporters and the runtime share no class of errors.
        raise RunError(f"ONNX Runtime cannot run this network: {explain(error)}") from error
    for count, answers in found.items():
        _require_agreement(answers, Answers(*(each[:count] for each in expected)), model.card)
    return converted, info, graph


def _require_agreement(found: Answers, expected: Answers, card: ModelCard) -> None:
    if [each.shape for each in found] != [each.shape for each in expected]:
        raise RunError("the converted network does not give an answer for each image")
    require_same_answers(found.values, expected.values, card)
    are_labels_same = card.task == "regression" or np.array_equal(found.labels, expected.labels)
    if not (are_labels_same and np.array_equal(found.unfamiliar, expected.unfamiliar)):
        raise RunError("the converted network gives other labels")


def _traced(module: nn.Module, example: Tensor) -> bytes:
    """Use PyTorch's older exporter, which takes a second where the newer one takes five or more."""
    graph, axes = io.BytesIO(), {"images": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example,), graph, dynamo=False, dynamic_axes=axes, **_NAMES)  # type: ignore[arg-type]
    return graph.getvalue()


def _exported(module: nn.Module, example: Tensor) -> bytes:
    """A user's code may branch on its input. Tracing would miss that, and this refuses it."""
    with quietly("onnx"):
        axes = ({0: torch.export.Dim("batch", min=1)},)
        program = torch.export.export(module, (example,), dynamic_shapes=axes)
        converted = torch.onnx.export(program, verbose=False, **_NAMES)  # type: ignore[arg-type]
    assert converted
    return bytes(converted.model_proto.SerializeToString())
