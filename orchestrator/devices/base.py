"""The interface of a device. Its defaults suit hardware that runs PyTorch eagerly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from orchestrator.devices.global_state import GLOBAL_STATE_LOCK, full_fp32, seeded
from orchestrator.spec.train import Precision
from orchestrator.tasks.base import Batch

Step = Callable[[Batch], None]
StepState = Callable[[], Sequence[Tensor]]
"""Lists every tensor that a step changes in place."""

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LARGEST_EVALUATION_BATCH = 8192


class StepRunner:
    """Runs each training step eagerly. A subclass may capture the step instead."""

    fallback_reason: str | None = None
    """Why a subclass has had to go back to eager steps."""

    def __call__(self, step: Step, batch: Batch, state: StepState) -> None:
        step(batch)

    def reset(self) -> None:
        """Forget what was captured, because the step is about to change."""


class Device(ABC):
    """One processor and the precision to train in, with all that differs between kinds of them."""

    chunk_values: ClassVar[int]
    """How many pixel values the loader prepares in one go."""
    evaluation_values: ClassVar[int]
    """How many values an evaluation batch may have in the model's widest layer."""
    can_sync_batch_norm: ClassVar[bool] = False
    validates_in_mixed_precision: ClassVar[bool] = False
    """Whether fp32 is so much slower that only the final scores are computed in it."""
    compiles_backbones: ClassVar[bool] = False

    def __init__(self, torch_device: torch.device, precision: Precision = "fp32") -> None:
        self.torch_device, self.dtype = torch_device, _DTYPES[precision]

    @abstractmethod
    def name(self) -> str:
        """Return the name of the hardware, for the console and the records."""

    @abstractmethod
    def fastest_precision(self) -> Precision:
        """Return a 16-bit type only if the hardware computes in it, as emulation is slow."""

    def fp32_settings(self) -> Sequence[Any]:
        """List the parts of `torch.backends` whose `fp32_precision` affects this device."""
        return []

    def step_runner(self) -> StepRunner:
        """Return the fastest way to run one trainer's steps."""
        return StepRunner()

    @property
    def has_exact_validation(self) -> bool:
        """Whether the validation scores during training are computed in fp32."""
        return self.dtype == torch.float32 or not self.validates_in_mixed_precision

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

    @contextmanager
    def exact_kernels(self, *, autotune: bool) -> Iterator[None]:
        """Make fp32 mean fp32 in a block. With `autotune`, kernels may be chosen by timing them."""
        with GLOBAL_STATE_LOCK, full_fp32(self.fp32_settings()):
            yield

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a tensor from the host to this device, without waiting for the device."""
        return tensor.to(self.torch_device)

    def queued_work(self) -> Callable[[], None]:
        """Return a function that waits, in any thread, for the work that is queued by now."""
        return lambda: None

    def busy_seconds(self, work: Callable[[], object]) -> float | None:
        """Return how long `work` keeps the device busy, if it waits for the host in between."""
        return None

    def evaluation_batch_size(self, widest: int) -> int:
        """Return how many images to evaluate at once, given the values in the widest layer."""
        return min(max(self.evaluation_values // widest, 1), _LARGEST_EVALUATION_BATCH)

    def room_for_data(self, shape: Sequence[int]) -> Tensor | None:
        """Return bytes of this shape in the device's own memory, if it has so much to spare."""
        return None

    def release_memory(self) -> None:  # noqa: B027
        """Give the memory of finished work back to the system, for other programs."""

    def limit_memory(self, fraction: float) -> None:  # noqa: B027
        """Free what earlier trials left, and hold this process to a fraction of the memory."""
