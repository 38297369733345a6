"""The interface of a device. Its defaults suit hardware that runs PyTorch eagerly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar

import torch
from torch import nn

from orchestrator.devices.global_state import GLOBAL_STATE_LOCK, seeded
from orchestrator.spec.train import Precision
from orchestrator.tasks.base import Batch

Step = Callable[[Batch], None]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LARGEST_EVALUATION_BATCH = 8192


class StepRunner:
    """Runs each training step eagerly. A subclass may capture or compile the step instead."""

    fallback_reason: str | None = None
    """Why a subclass has had to go back to eager steps."""

    def __call__(self, step: Step, batch: Batch) -> None:
        step(batch)


class Device(ABC):
    """One processor and the precision to train in, with all that differs between kinds of them."""

    chunk_values: ClassVar[int]
    """How many pixel values the loader prepares in one go."""
    evaluation_values: ClassVar[int]
    """How many values an evaluation batch may have in the model's widest layer."""
    can_sync_batch_norm: ClassVar[bool] = False
    step_runner: ClassVar[type[StepRunner]] = StepRunner

    def __init__(self, torch_device: torch.device, precision: Precision = "fp32") -> None:
        self.torch_device, self.dtype = torch_device, _DTYPES[precision]

    @abstractmethod
    def name(self) -> str:
        """Return the name of the hardware, for the console and the records."""

    @abstractmethod
    def fastest_precision(self) -> Precision:
        """Return a 16-bit type only if the hardware computes in it, as emulation is slow."""

    def autocast(self) -> torch.autocast:
        """Run a forward pass in this device's precision."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.torch_device.type, self.dtype, is_mixed, cache_enabled=False)

    @contextmanager
    def inference(self, layers: nn.Module) -> Iterator[None]:
        """Run frozen layers in this device's precision, in the fastest way that it has."""
        layers.eval()
        with torch.no_grad(), self.exact_kernels(autotune=False), self.autocast():
            yield

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        """Seed every generator that a model may draw from, for the length of a block."""
        return seeded(seed)

    def exact_kernels(self, *, autotune: bool) -> AbstractContextManager[object]:
        """Make fp32 mean fp32 in a block. With `autotune`, kernels may be chosen by timing them."""
        return GLOBAL_STATE_LOCK

    def evaluation_batch_size(self, widest: int) -> int:
        """Return how many images to evaluate at once, given the values in the widest layer."""
        return min(max(self.evaluation_values // widest, 1), _LARGEST_EVALUATION_BATCH)

    def can_hold(self, size: int) -> bool:
        """Say whether a dataset of so many bytes should be copied to the device's own memory."""
        return False

    def limit_memory(self, fraction: float) -> None:  # noqa: B027
        """Free what earlier trials left, and hold this process to a fraction of the memory."""
