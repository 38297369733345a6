"""Chooses what runs a run's model: ONNX Runtime on a CPU, or PyTorch.

PyTorch is imported inside the functions, because a model from the cache does not need it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import OrchestratorError
from orchestrator.inference import onnx_cache
from orchestrator.inference.base import BasePredictor
from orchestrator.inference.chunks import Chunk
from orchestrator.runs.folder import RunFolder

if TYPE_CHECKING:
    from orchestrator.inference.predictor import Predictor

# These are the drivers of NVIDIA, of AMD and of WSL.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
# A CPU has labelled this many pictures before PyTorch has started a GPU.
_FEW_PICTURES = 16


def suits_onnx(folder: RunFolder, chunks: Sequence[Chunk]) -> bool:
    """Tell whether ONNX Runtime is likely to label these inputs sooner than PyTorch."""
    are_pictures = all(chunk.kind == "pictures" for chunk in chunks)
    are_few = are_pictures and sum(len(chunk.items) for chunk in chunks) <= _FEW_PICTURES
    return not has_custom_code(folder) and (are_few or not can_use_gpu(folder))


def can_use_gpu(folder: RunFolder) -> bool:
    """Tell whether the run's model could run on a GPU. Without a driver, PyTorch is not asked."""
    if not any(Path(each).exists() for each in _GPU_DRIVERS):
        return False
    from orchestrator.devices.hardware import best_device

    return best_device(folder.spec.resources.device).type != "cpu"


def has_custom_code(folder: RunFolder) -> bool:
    """A user's module converts slowly, and is not cached, as it may import code that changes."""
    return bool(folder.spec.model.module)


def pytorch_predictor(folder: RunFolder, device: str | None = None) -> "Predictor":
    """Build the run's best model on that kind of device, or on the one that its spec allows."""
    from orchestrator.devices.hardware import best_device
    from orchestrator.inference.predictor import Predictor

    return Predictor(folder, best_device(device or folder.spec.resources.device))


def cpu_predictor(
    folder: RunFolder,
    threads: int | None = None,
    on_fallback: Callable[[OrchestratorError], None] = lambda reason: None,
) -> BasePredictor:
    """Load the run's best model into ONNX Runtime or, if that cannot run it, into PyTorch."""
    entry = None if has_custom_code(folder) else onnx_cache.cache_entry(folder)
    if entry and (cached := onnx_cache.load(entry, folder, threads)):
        return cached

    from orchestrator.inference.onnx_conversion import convert

    model = pytorch_predictor(folder, "cpu")
    try:
        predictor, info, graph = convert(model, threads)
    except OrchestratorError as reason:
        on_fallback(reason)
        return pytorch_predictor(folder, "cpu")
    # Another process may have replaced the model in the meantime.
    if entry and entry == onnx_cache.cache_entry(folder):
        onnx_cache.store(entry, info, graph)
    return predictor
