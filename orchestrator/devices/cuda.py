"""An NVIDIA GPU as a device, with the training step replayed as a CUDA graph."""

import gc
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

from orchestrator.devices.base import Device, Step, StepRunner
from orchestrator.devices.global_state import GLOBAL_STATE_LOCK, seeded
from orchestrator.spec.train import Precision
from orchestrator.tasks.base import Batch

_RESIDENT_FRACTION = 0.4


class GraphRunner(StepRunner):
    """Replays one trainer's step as a CUDA graph, which is one launch in place of hundreds.

    Each batch size is captured once it has run eagerly. That step, in which cuDNN chooses its
    kernels, is an ordinary one, and capture computes nothing; so the weights get no extra update.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.warmed_up: set[int] = set()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch]] = {}

    def __call__(self, step: Step, batch: Batch) -> None:
        size = batch.total
        if size in self.warmed_up and size not in self.graphs and self.fallback_reason is None:
            self._capture(step, batch)
        if size not in self.graphs:
            self._run_eagerly(step, batch)
            return
        graph, inputs = self.graphs[size]
        for captured, fresh in zip(inputs[:3], batch[:3], strict=True):
            captured.copy_(fresh)
        graph.replay()

    def _run_eagerly(self, step: Step, batch: Batch) -> None:
        if self.graphs:
            # They hold a whole step's memory, which the eager step would need a second time.
            torch.cuda.synchronize()
            self.graphs.clear()
        # It runs on the capturing stream, which then has its cuBLAS workspace before the capture.
        with self._on_own_stream():
            step(batch)
        self.warmed_up.add(batch.total)

    def _capture(self, step: Step, batch: Batch) -> None:
        inputs = Batch._make([*(tensor.clone() for tensor in batch[:3]), batch.total])
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time and keep nothing between steps, so they can share memory.
        pool = next((other.pool() for other, _ in self.graphs.values()), None)
        try:
            capturing = torch.cuda.graph(graph, pool, self.stream, "thread_local")
            with self._on_own_stream(), capturing, _forbid_synchronization():
                step(inputs)
        except RuntimeError as error:
            self.fallback_reason = str(error).partition("\n")[0]
        else:
            self.graphs[batch.total] = graph, inputs

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)


class CudaDevice(Device):
    """One GPU, with batches large enough to fill it and to hide the cost of its launches."""

    chunk_values, evaluation_values = 1 << 25, 1 << 26
    can_sync_batch_norm = True
    step_runner = GraphRunner

    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device)

    def fastest_precision(self) -> Precision:
        generation, _ = torch.cuda.get_device_capability(self.torch_device)
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with seeded(seed), torch.random.fork_rng(devices=[self.torch_device]):
            torch.cuda.manual_seed(seed)
            yield

    @contextmanager
    def exact_kernels(self, *, autotune: bool) -> Iterator[None]:
        flags = torch.backends.cudnn.flags(enabled=True, benchmark=autotune, allow_tf32=False)
        with GLOBAL_STATE_LOCK, flags:
            yield

    def can_hold(self, size: int) -> bool:
        return size < _RESIDENT_FRACTION * torch.cuda.mem_get_info(self.torch_device)[0]

    def limit_memory(self, fraction: float) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(fraction, self.torch_device)

    def measure(self, work: Callable[[], None]) -> tuple[float, int]:
        """Run `work`, and return the fraction of its time that the GPU was busy, and its bytes."""
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            started = time.perf_counter()
            work()
            seconds = time.perf_counter() - started
        busy = sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6
        free, total = torch.cuda.mem_get_info(self.torch_device)
        return busy / seconds, total - free


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make an operation that waits for the device raise, before it can spoil the capture."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        earlier = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
