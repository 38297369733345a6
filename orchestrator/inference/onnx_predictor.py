"""Predicts with ONNX Runtime, which starts ten times sooner than PyTorch and is faster on a CPU."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from orchestrator.data.images import Pixels
from orchestrator.inference.answers import Answers
from orchestrator.inference.base import BasePredictor
from orchestrator.limits import usable_physical_cores
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import ModelCard

# Without this, ONNX Runtime reports its use to Microsoft as soon as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# A small model is done with a small batch about as soon as a second thread has woken up.
_SMALL_MULTIPLY_ADDS, _SMALL_BATCH = 10**7, 64
_LOG_ONLY_FATAL_ERRORS = 4


class OnnxInfo(BaseModel):
    """What a predictor needs to know of a model besides its graph."""

    card: ModelCard
    batch_size: int
    multiply_adds: int


class OnnxPredictor(BasePredictor):
    """Runs a graph that takes decoded images and gives `Answers`."""

    def __init__(
        self, folder: RunFolder, info: OnnxInfo, graph: bytes | Path, threads: int | None = None
    ) -> None:
        self.folder, self.card, self.batch_size = folder, info.card, info.batch_size
        self.session = self.session_for_few = open_session(graph, threads)
        if info.multiply_adds <= _SMALL_MULTIPLY_ADDS:
            self.session_for_few = open_session(graph, threads=1)

    def answer(self, images: Pixels) -> Answers:
        session = self.session_for_few if len(images) <= _SMALL_BATCH else self.session
        return Answers(*session.run(None, {"images": images}))


def open_session(graph: bytes | Path, threads: int | None = None) -> Any:
    """Load an ONNX graph on the CPU. By default it uses as many threads as PyTorch would."""
    import onnxruntime  # It comes after the setting above.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or _default_threads()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS  # The others are raised as exceptions.
    # Between two batches, the cores are needed for decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def save_optimized(graph: bytes, file: Path) -> None:
    """Write a graph that loads in half the time: its layers are fused, and its weights are mapped.

    The weights go into a second file beside it.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    # The highest level would tie the file to this kind of processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(file)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights.bin"
    )
    onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def _default_threads() -> int:
    cores, asked = usable_physical_cores(), os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(asked) or cores) if asked.isdecimal() else cores
