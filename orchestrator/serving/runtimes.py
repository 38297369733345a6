"""Chooses what runs the served model: ONNX Runtime on a CPU, or PyTorch.

ONNX Runtime fuses layers. It also takes a batch in one call, whereas PyTorch needs the interpreter
after each layer, and must then wait for the thread that answers the requests.
"""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from orchestrator.data.images import Pixels
from orchestrator.devices.threads import usable_threads
from orchestrator.errors import OrchestratorError
from orchestrator.inference.export import export
from orchestrator.inference.predictor import Answers, Predictor
from orchestrator.runs.predictions import AnyPrediction

# A smaller model is done with a batch about as soon as a second thread has woken up.
_THREADED_MULTIPLY_ADDS = 10**7
Runtime = Callable[[Sequence[str], Pixels, int], list[AnyPrediction]]
"""Does what `Predictor.predict_images` does."""


def choose_runtime(predictor: Predictor, may_export: bool) -> Runtime:
    """Return ONNX Runtime if the model is on a CPU and its export is sound, and else PyTorch."""
    if may_export and predictor.device.type == "cpu":
        try:
            return _onnx_runtime(predictor)
        except OrchestratorError as error:
            logging.getLogger(__name__).warning("PyTorch runs the model, more slowly: %s", error)
    return predictor.predict_images


def _onnx_runtime(predictor: Predictor) -> Runtime:
    with tempfile.TemporaryDirectory() as folder:
        export(predictor.folder, file := Path(folder, "model.onnx"), "onnx", answers=True)
        import onnxruntime  # The export has checked that this extra is installed.

        options = onnxruntime.SessionOptions()
        work = sum(plan.multiply_adds for plan in predictor.plans)
        options.intra_op_num_threads = usable_threads() if work > _THREADED_MULTIPLY_ADDS else 1
        # Between two batches, the cores are needed for decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    outputs = [session.get_outputs()[0].name, "unfamiliar"]

    def predict_images(names: Sequence[str], images: Pixels, top: int) -> list[AnyPrediction]:
        pixels = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        answers = Answers(*map(torch.from_numpy, session.run(outputs, {"images": pixels})))
        return predictor.predictions_from(names, answers, top)

    return predict_images
