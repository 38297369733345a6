"""A training step replayed as a CUDA graph: one launch in place of hundreds."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from orchestrator.data.loader import Batch


class GraphedStep:
    """Captures the step for each batch size, once that size has run eagerly.

    The eager step, which lets cuDNN choose its kernels, is an ordinary step of the run, and
    capture computes nothing; so no extra update leaks into the weights.
    """

    def __init__(self, step: Callable[[Batch], None]) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        self.warmed_up: set[int] = set()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch]] = {}
        self.refusal: str | None = None
        """Why the step could not be captured, after which it stays eager."""

    def __call__(self, batch: Batch) -> None:
        size = batch.total
        if size in self.warmed_up and size not in self.graphs and self.refusal is None:
            self._capture(batch)
        if size not in self.graphs:
            self._run_eagerly(batch)
            return
        graph, inputs = self.graphs[size]
        for captured, fresh in zip(inputs[:3], batch[:3], strict=True):
            captured.copy_(fresh)
        graph.replay()

    def _run_eagerly(self, batch: Batch) -> None:
        if self.graphs:
            # They hold a whole step's memory, which the eager step would need a second time.
            torch.cuda.synchronize()
            self.graphs.clear()
        # On the capturing stream, which then has its cuBLAS workspace before the capture.
        with self._on_own_stream():
            self.step(batch)
        self.warmed_up.add(batch.total)

    def _capture(self, batch: Batch) -> None:
        inputs = Batch(
            batch.images.clone(), batch.labels.clone(), batch.targets.clone(), batch.total
        )
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time and keep nothing between steps, so they can share memory.
        pool = next((other.pool() for other, _ in self.graphs.values()), None)
        try:
            capturing = torch.cuda.graph(graph, pool, self.stream, "thread_local")
            with self._on_own_stream(), capturing, _refusing_to_wait():
                self.step(inputs)
        except RuntimeError as error:
            self.refusal = str(error).partition("\n")[0]
        else:
            self.graphs[batch.total] = graph, inputs

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes an operation that waits for the device raise, before it can spoil the capture."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
