"""Exports a run's model as one file that needs none of our code."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import torch
from torch import Tensor, nn

from orchestrator.data.scaling import PixelScaler
from orchestrator.devices.global_state import GLOBAL_STATE_LOCK
from orchestrator.errors import InputError, OrchestratorError, RunError, explain, require_extra
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.preprocessing import describe_input, preprocessing_code
from orchestrator.models.build import InputAdapter
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import ModelCard
from orchestrator.storage.files import atomic_write
from orchestrator.storage.locations import Location

_TOLERANCE = 1e-3
_MOST_ONNX_BYTES = 2e9
_CHECKED_BATCHES = (1, 5)
_TRACED_BATCH = 3

Runner = Callable[[Tensor], Tensor]


class _Exported(nn.Module):
    """A model in the plain layout, as tracing makes channels-last strides limit the batch."""

    def __init__(self, model: Predictor) -> None:
        super().__init__()
        self.model, self.activation = model.model, model.task.activation
        for module in self.modules():
            if isinstance(module, PixelScaler | InputAdapter):
                module.layout = torch.contiguous_format
        for weight in self.parameters():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)

    def forward(self, images: Tensor) -> Tensor:
        return self.activation(self.model(images))


def export(folder: RunFolder, target: Location, format: str | None) -> None:
    """Write the model as ONNX or PT2, and keep the file only if it loads and answers the same."""
    suffix = target.name.rpartition(".")[2].lower()
    if suffix not in _WRITERS or format not in (None, suffix):
        raise InputError(f"an export's name ends in .{format or 'onnx or .pt2'}, unlike {target}")
    if suffix == "onnx":
        for package in ("onnxscript", "onnxruntime"):
            require_extra(package, "onnx", "exporting to ONNX")
    # There are two, as tracing changes the layout, and the check needs the run's own model.
    model, traced = (Predictor(folder, torch.device("cpu")) for _ in range(2))
    size = sum(each.nbytes for each in model.model.state_dict().values())
    if suffix == "onnx" and size > _MOST_ONNX_BYTES:
        raise InputError(f"one ONNX file holds 2 GB, not {size / 1e9:.1f}; export to .pt2")
    card, generator = model.card, torch.Generator().manual_seed(0)
    metadata = {
        "task": card.task,
        "classes": json.dumps(card.classes),
        **({"thresholds": json.dumps(card.thresholds)} if card.thresholds else {}),
        "input_shape": json.dumps(card.shape),
        "input": describe_input(card),
        "resize": card.resize,
        "preprocessing": preprocessing_code(card, folder.manifest().outline.data.reading),
    }
    example, *checks = (
        torch.rand(count, *card.shape, generator=generator) * 255
        for count in (_TRACED_BATCH, *_CHECKED_BATCHES)
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    # Tracing changes settings that a thread which is training relies on.
    with atomic_write(target) as draft, GLOBAL_STATE_LOCK, _quietly(suffix), torch.no_grad():
        batch = {0: torch.export.Dim("batch")}
        program = torch.export.export(_Exported(traced).eval(), (example,), dynamic_shapes=(batch,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has this machine's paths.
        run = _WRITERS[suffix](program, metadata, draft)
        for images in checks:
            if not (gap := _gap(run(images), model(images), card)) <= _TOLERANCE:
                raise RunError(f"the export's answers are off by {gap:.2g}, so it was not kept")


def _gap(exported: Tensor, own: Tensor, card: ModelCard) -> float:
    """Numbers are compared by their targets' spread, or by their own size if that is larger."""
    unit = torch.tensor(card.target_scaling.std if card.target_scaling else 1.0)
    return float(((exported - own).abs() / own.abs().maximum(unit)).max())


def _write_onnx(
    program: torch.export.ExportedProgram, metadata: dict[str, str], file: Path
) -> Runner:
    import onnxruntime  # It is an optional extra.

    output = "values" if metadata["task"] == "regression" else "probabilities"
    names = {"input_names": ["images"], "output_names": [output]}
    converted = torch.onnx.export(program, dynamic_shapes=({0: "batch"},), verbose=False, **names)  # type: ignore[arg-type]
    assert converted
    converted.model.metadata_props.update(metadata)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    file.write_bytes(converted.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _write_pt2(
    program: torch.export.ExportedProgram, metadata: dict[str, str], file: Path
) -> Runner:
    with file.open("w+b") as opened:
        torch.export.save(program, opened, extra_files=metadata)
        opened.seek(0)
        return torch.export.load(opened).module()


_WRITERS = {"onnx": _write_onnx, "pt2": _write_pt2}


@contextmanager
def _quietly(suffix: str) -> Iterator[None]:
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
