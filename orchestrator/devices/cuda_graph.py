"""Replays a training step as a CUDA graph, which is one launch in place of hundreds."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from orchestrator.devices.base import Device, Step, StepRunner, StepState
from orchestrator.tasks.base import Batch

# Atomic additions round differently each time, and Adam magnifies that where a gradient is all
# but zero. So a few small tensors may be far off, while a faulty graph spoils most of the values.
_MOST_ERROR_OF_AN_UPDATE, _MOST_VALUES_OFF = 0.25, 0.02


class GraphRunner(StepRunner):
    """Captures one trainer's step for each batch size, once that size has run eagerly.

    That eager step, in which cuDNN chooses its kernels, is an ordinary one, and capture computes
    nothing; so the weights get no extra update. The first replay is compared with an eager step
    from the same state. If they differ, or capture fails, all later steps are eager.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device.torch_device)
        self.reset()

    def reset(self) -> None:
        self.device.queued_work()()  # A graph must outlive its last replay.
        self.warmed_up: set[int] = set()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch]] = {}
        self.is_checked = False

    def __call__(self, step: Step, batch: Batch, state: StepState) -> None:
        size = batch.total
        if size in self.warmed_up and size not in self.graphs and self.fallback_reason is None:
            if not self.is_checked:
                return self._capture_and_check(step, batch, state())
            self._capture(step, batch)
        return self._replay(batch) if size in self.graphs else self._run_eagerly(step, batch)

    def _capture_and_check(self, step: Step, batch: Batch, state: Sequence[Tensor]) -> None:
        """Take one step both ways. The copies stay on the host, as the GPU may be nearly full."""
        gpu = self.device.torch_device
        before, rng_before = _copied(state), torch.cuda.get_rng_state(gpu)
        self._run_eagerly(step, batch)
        expected = _copied(state)
        self._capture(step, batch)
        if batch.total not in self.graphs:
            return
        _assign(state, before)
        with torch.random.fork_rng(devices=[gpu]):
            torch.cuda.set_rng_state(rng_before, gpu)  # It must draw the same dropout masks.
            self._replay(batch)
        self.is_checked = True
        if not is_same_update(before, expected, _copied(state)):
            self.fallback_reason = "its first replay made another update than the eager step"
            self.graphs.clear()
        _assign(state, expected)

    def _replay(self, batch: Batch) -> None:
        graph, inputs = self.graphs[batch.total]
        for captured, fresh in zip(inputs[:3], batch[:3], strict=True):
            captured.copy_(fresh)
        graph.replay()

    def _run_eagerly(self, step: Step, batch: Batch) -> None:
        if self.graphs:
            # They hold a whole step's memory, which the eager step would need a second time.
            self.device.queued_work()()
            self.graphs.clear()
        # cuDNN times its kernels anew for each alignment in memory, which a capture would not
        # survive. A slice of a chunk may be aligned otherwise than a graph's input, but not a copy.
        inputs = Batch._make([*map(torch.clone, batch[:3]), batch.total])
        # It runs on the capturing stream, which then has its cuBLAS workspace before the capture.
        with self._on_own_stream():
            step(inputs)
        self.warmed_up.add(batch.total)

    def _capture(self, step: Step, batch: Batch) -> None:
        # The inputs are blank, so that the check notices a graph that ignores the later ones.
        inputs = Batch._make([*map(torch.zeros_like, batch[:3]), batch.total])
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time and keep nothing between steps, so they can share memory.
        pool = next((other.pool() for other, _ in self.graphs.values()), None)
        try:
            capturing = torch.cuda.graph(graph, pool, self.stream, "thread_local")
            with self._on_own_stream(), _pause_gc(), capturing, _forbid_synchronization():
                step(inputs)
        except RuntimeError as error:
            self.fallback_reason = str(error).partition("\n")[0]
        else:
            self.graphs[batch.total] = graph, inputs

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self.device.torch_device)
        self.stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            usual.wait_stream(self.stream)


def is_same_update(
    before: Sequence[Tensor], expected: Sequence[Tensor], found: Sequence[Tensor]
) -> bool:
    """Say whether two steps from the same state changed it alike, up to rounding."""
    changed = off = 0
    for start, right, other in zip(before, expected, found, strict=True):
        if not right.isfinite().all():
            continue
        if not other.isfinite().all():  # However few they are, they would spread.
            return False
        update, error = (float(each.float().dist(right.float())) for each in (start, other))
        if update or error:
            changed += right.numel()
            off += 0 if error <= _MOST_ERROR_OF_AN_UPDATE * update else right.numel()
    return off <= _MOST_VALUES_OFF * changed


def _copied(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().to("cpu", copy=True) for each in tensors]


@torch.no_grad()
def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Freeing the graph of an earlier trainer in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
