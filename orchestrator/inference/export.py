"""Exports a run's model as one file that needs none of our code."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from orchestrator.data.conversion import fitted_array
from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.global_state import GLOBAL_STATE_LOCK
from orchestrator.errors import InputError, OrchestratorError, RunError, explain
from orchestrator.inference.onnx_predictor import open_session
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.preprocessing import describe_input, preprocessing_code
from orchestrator.inference.resizing import PillowResize
from orchestrator.models.build import InputAdapter
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import ModelCard
from orchestrator.storage.files import atomic_write
from orchestrator.storage.locations import Location
from orchestrator.tasks.multiclass import Multiclass

_TOLERANCE = 1e-3
# A pixel that lies halfway between two levels may be rounded otherwise than by Pillow.
_RESIZED_TOLERANCE = 0.05
_MOST_ONNX_BYTES = 2e9
CHECKED_BATCHES = (1, 5)
TRACED_BATCH = 3
_AXES = {0: "batch", 2: "height", 3: "width"}
_OUTPUTS = {
    "multiclass": ["probabilities", "label", "confidence", "unfamiliar"],
    "multilabel": ["probabilities", "labels", "unfamiliar"],
    "regression": ["values", "unfamiliar"],
}

Runner = Callable[[Tensor], NDArray[Any]]
"""Runs a file that was loaded back, and returns its first output."""


class _Exported(nn.Module):
    """A model from decoded pictures to its outputs and, if it is asked for them, its `answers`."""

    def __init__(self, predictor: Predictor, answers: bool) -> None:
        super().__init__()
        self.predictor, self.answers, card = predictor, answers, predictor.card
        self.resize = PillowResize(card.shape[1], card.shape[2], card.resize)
        self.model = predictor.model
        if answers:
            self.detector = predictor.detector
        use_plain_layout(self)

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        pixels, task = self.resize(images), self.predictor.task
        if not self.answers:
            return task.activation(self.model(pixels))
        _, values, labels, unfamiliar = self.predictor.outputs(pixels)
        found = {"values": values, "probabilities": values, "unfamiliar": unfamiliar}
        found |= {"label": labels, "labels": labels}
        if isinstance(task, Multiclass):
            found["confidence"] = task.confidences(values)
        return {name: found[name] for name in _OUTPUTS[self.predictor.card.task]}


def export(folder: RunFolder, target: Location, format: str | None, answers: bool = False) -> None:
    """Write the model as ONNX or PT2, and keep the file only if it loads and answers the same.

    With `answers`, the file gives the labels and `unfamiliar` beside the probabilities.
    """
    suffix = target.name.rpartition(".")[2].lower()
    if suffix not in _WRITERS or format not in (None, suffix):
        raise InputError(f"an export's name ends in .{format or 'onnx or .pt2'}, unlike {target}")
    # There are two, as tracing changes the layout, and the check needs the run's own model.
    model, traced = (Predictor(folder, torch.device("cpu")) for _ in range(2))
    if suffix == "onnx":
        require_fits_onnx(model)
    # A program that took the likeliest class would silently ignore the operating point.
    answers |= model.card.task == "multiclass" and model.card.operating_point is not None
    metadata, (channels, height, width) = _metadata(model, answers), model.card.shape
    # Tracing would take sizes that happen to be equal, or to be 1, as fixed.
    example = torch.zeros(TRACED_BATCH, channels, 2 * height + 5, 2 * (height + width) + 7)
    axes = {axis: torch.export.Dim(name, min=1) for axis, name in _AXES.items()}
    target.parent.mkdir(parents=True, exist_ok=True)
    # Tracing changes settings that a thread which is training relies on.
    with atomic_write(target) as draft, GLOBAL_STATE_LOCK, quietly(suffix), torch.no_grad():
        exported = _Exported(traced, answers).eval()
        program = torch.export.export(exported, (example,), dynamic_shapes=(axes,))
        program.example_inputs = (example[:, :, :2, :2].clone(),), {}  # The file holds them.
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has this machine's paths.
        _check(_WRITERS[suffix](program, metadata, draft), model)


def use_plain_layout(model: nn.Module) -> None:
    """Put the channels first, because tracing makes channels-last strides limit the batch size."""
    for module in model.modules():
        if isinstance(module, PixelScaler | InputAdapter):
            module.layout = torch.contiguous_format
    for weight in model.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)


def require_fits_onnx(model: Predictor) -> None:
    """Refuse a model that is too large for one ONNX file."""
    size = sum(each.nbytes for each in model.model.state_dict().values())
    if size > _MOST_ONNX_BYTES:
        raise InputError(f"one ONNX file holds 2 GB, not {size / 1e9:.1f}; export to .pt2")


def _metadata(model: Predictor, answers: bool) -> dict[str, str]:
    card, point = model.card, model.card.operating_point
    return {
        "task": card.task,
        "classes": json.dumps(card.classes),
        **({"thresholds": json.dumps(card.thresholds)} if card.thresholds else {}),
        **({"operating_point": point.model_dump_json()} if point else {}),
        "input_shape": json.dumps(card.shape),
        "input": describe_input(card),
        "outputs": json.dumps(_OUTPUTS[card.task][: None if answers else 1]),
        "resize": card.resize,
        "preprocessing": preprocessing_code(card, model.summary.reading),
    }


def _check(run: Runner, model: Predictor) -> None:
    """Compare the file with the run on random images, of the model's own size and of another."""
    card, generator = model.card, np.random.default_rng(0)
    channels, height, width = card.shape
    cases = [((count, height, width), _TOLERANCE) for count in CHECKED_BATCHES]
    for size, tolerance in [
        *cases,
        ((2, height * 7 // 5 + 1, width * 7 // 4 + 2), _RESIZED_TOLERANCE),
    ]:
        images = generator.integers(0, 256, (*size, channels), np.uint8)
        fitted = np.stack([fitted_array(each, card.shape, card.resize, None) for each in images])
        given, own = (torch.from_numpy(x).permute(0, 3, 1, 2).float() for x in (images, fitted))
        require_same_answers(run(given.contiguous()), model(own).numpy(), card, tolerance)


def require_same_answers(
    exported: NDArray[Any], own: NDArray[Any], card: ModelCard, tolerance: float = _TOLERANCE
) -> None:
    """Numbers are compared by their targets' spread, or by their own size if that is larger."""
    unit = card.target_scaling.std if card.target_scaling else 1.0
    gap = (np.abs(exported - own) / np.maximum(np.abs(own), unit)).max()
    if not gap <= tolerance:
        raise RunError(f"the export's answers are off by {gap:.2g}, so it was not kept")


def _write_onnx(
    program: torch.export.ExportedProgram, metadata: dict[str, str], file: Path
) -> Runner:
    names = {"input_names": ["images"], "output_names": json.loads(metadata["outputs"])}
    converted = torch.onnx.export(program, dynamic_shapes=(_AXES,), verbose=False, **names)
    assert converted
    converted.model.metadata_props.update(metadata)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    file.write_bytes(converted.model_proto.SerializeToString())
    session = open_session(file)
    return lambda images: np.asarray(session.run(None, {"images": images.numpy()})[0])


def _write_pt2(
    program: torch.export.ExportedProgram, metadata: dict[str, str], file: Path
) -> Runner:
    with file.open("w+b") as opened:
        torch.export.save(program, opened, extra_files=metadata)
        opened.seek(0)
        module = torch.export.load(opened).module()
    first, *others = json.loads(metadata["outputs"])
    return lambda images: np.asarray(module(images)[first] if others else module(images))


_WRITERS = {"onnx": _write_onnx, "pt2": _write_pt2}


@contextmanager
def quietly(suffix: str) -> Iterator[None]:
    """Hide the pages that the exporters print, and keep only the first line of a failure."""
    earlier_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            yield
    except (OrchestratorError, OSError):
        raise
    except Exception as error:
        raise RunError(f"this network cannot be exported to {suffix}: {explain(error)}") from error
    finally:
        logging.disable(earlier_level)
