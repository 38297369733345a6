"""An NVIDIA GPU as a device. Its CUDA graphs are in `cuda_graph`."""

import gc
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from orchestrator.devices.base import Device, StepRunner
from orchestrator.devices.cuda_graph import GraphRunner
from orchestrator.devices.global_state import seeded
from orchestrator.devices.malloc import return_freed_memory
from orchestrator.spec.train import Precision

_RESIDENT_FRACTION = 0.4
# The host may get this many copies ahead of the GPU, each of which holds memory on both.
_MOST_UPLOADS_AHEAD = 16


class CudaDevice(Device):
    """One GPU, with batches large enough to fill it and to hide the cost of its launches."""

    chunk_values, evaluation_values = 1 << 25, 1 << 26
    can_sync_batch_norm = validates_in_mixed_precision = compiles_backbones = True

    def __init__(self, torch_device: torch.device, precision: Precision = "fp32") -> None:
        super().__init__(torch_device, precision)
        self._uploads: deque[Callable[[], None]] = deque()

    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device)

    def fastest_precision(self) -> Precision:
        generation, _ = torch.cuda.get_device_capability(self.torch_device)
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"

    def fp32_settings(self) -> Sequence[Any]:
        cudnn: Any = torch.backends.cudnn
        # In mixed precision no convolution is in fp32, and torch.compile reads cuDNN's older flag.
        # Its parts are left alone if they follow it, as their default cannot be set again.
        convolutions = [cudnn, cudnn.conv, cudnn.rnn] if self.dtype == torch.float32 else []
        return [torch.backends.cuda.matmul, *convolutions]

    def step_runner(self) -> StepRunner:
        return GraphRunner(self)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        gpu = self.torch_device
        with seeded(seed), torch.random.fork_rng(devices=[gpu]), torch.cuda.device(gpu):
            torch.cuda.manual_seed(seed)
            yield

    @contextmanager
    def exact_kernels(self, *, autotune: bool) -> Iterator[None]:
        cudnn = torch.backends.cudnn
        with super().exact_kernels(autotune=autotune):
            # Timing would undo a user's request for the same kernels in every run.
            earlier, cudnn.benchmark = cudnn.benchmark, autotune and not cudnn.deterministic
            try:
                yield
            finally:
                cudnn.benchmark = earlier

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy from pinned memory on a stream of its own, so that the GPU computes meanwhile."""
        if len(self._uploads) == _MOST_UPLOADS_AHEAD:
            self._uploads.popleft()()
        computing, copying = torch.cuda.current_stream(self._index), _copy_stream(self._index)
        with torch.cuda.stream(copying):
            uploaded = tensor.pin_memory().to(self.torch_device, non_blocking=True)
        computing.wait_stream(copying)
        uploaded.record_stream(computing)  # Or the next copy could reuse its memory too soon.
        self._uploads.append(self.queued_work())
        return uploaded

    def queued_work(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.torch_device))
        return event.synchronize

    def busy_seconds(self, work: Callable[[], object]) -> float:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            work()
        return float(sum(each.self_device_time_total for each in profiler.key_averages()) / 1e6)

    def used_bytes(self) -> int:
        """Return the memory that all processes have taken on this GPU."""
        free, total = torch.cuda.mem_get_info(self.torch_device)
        return total - free

    def room_for_data(self, shape: Sequence[int]) -> Tensor | None:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self._index)
        spare = min(free, allowed - torch.cuda.memory_reserved(self.torch_device))
        if math.prod(shape) < _RESIDENT_FRACTION * spare:
            with suppress(torch.OutOfMemoryError):  # Another process may have been quicker.
                return torch.empty(shape, dtype=torch.uint8, device=self.torch_device)
        return None

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        return_freed_memory()

    def limit_memory(self, fraction: float) -> None:
        self.release_memory()
        torch.cuda.set_per_process_memory_fraction(float(fraction), self._index)

    @property
    def _index(self) -> int:
        index = self.torch_device.index
        return torch.cuda.current_device() if index is None else index


@cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    """All loaders share one, as each stream keeps cached memory that no other can use."""
    return torch.cuda.Stream(index)
