"""A training step replayed as a CUDA graph: one launch in place of hundreds."""

from collections import Counter
from collections.abc import Callable

import torch

from orchestrator.data.feed import Batch

_EAGER_STEPS = 2


class GraphedStep:
    """Captures the step for each batch size, once that size has run eagerly.

    The eager steps, which let cuDNN choose its kernels, are ordinary steps of the run, and
    capture computes nothing; so no extra update leaks into the weights.
    """

    def __init__(self, step: Callable[[Batch], None]) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        self.seen: Counter[int] = Counter()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch]] = {}
        # Graphs run one at a time and keep nothing between steps, so they can share memory.
        self.pool = torch.cuda.graph_pool_handle()
        self.refusal: str | None = None
        """Why the step could not be captured, after which it stays eager."""

    def __call__(self, batch: Batch) -> None:
        size = batch.total
        self.seen[size] += 1
        if self.seen[size] == _EAGER_STEPS + 1 and self.refusal is None:
            self._capture(batch)
        if size in self.graphs:
            graph, inputs = self.graphs[size]
            for captured, fresh in zip(inputs[:3], batch[:3], strict=True):
                captured.copy_(fresh)
            graph.replay()
            return
        # On the capturing stream, which then has its cuBLAS workspace before the capture.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, batch: Batch) -> None:
        inputs = Batch(
            batch.images.clone(), batch.labels.clone(), batch.targets.clone(), batch.total
        )
        graph = torch.cuda.CUDAGraph()
        try:
            # A step that waits for the device is found out here, before it can spoil the stream.
            with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                torch.cuda.set_sync_debug_mode("error")
                try:
                    self.step(inputs)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        except RuntimeError as error:
            self.refusal = str(error).partition("\n")[0]
        else:
            self.graphs[batch.total] = graph, inputs
