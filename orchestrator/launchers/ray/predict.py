"""Labels pictures on a Ray cluster, from inside a job on its head. The head only lists them.

The workers are actors, because a task could get another GPU than the one that its process has
loaded the model onto. An actor that has no node yet is what makes the autoscaler add one.
"""

import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from orchestrator.errors import InputError, WorkerLostError, explain
from orchestrator.inference.chunks import Chunk, ChunkResult, into_chunks, list_inputs
from orchestrator.launchers.jobs import BatchPrediction
from orchestrator.launchers.ray.cluster_size import cluster_machine
from orchestrator.launchers.ray.tasks import explaining_environment
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.locations import is_url, locate

# Much of decoding holds Python's lock, so a large node does more with several workers.
_MOST_THREADS = 4
_MOST_LOSSES = 6
_REPORT_SECONDS, _PATIENCE_SECONDS = 0.5, 20


def predict_on_cluster(
    task: BatchPrediction,
    model: Mapping[str, bytes],
    announce: Callable[[str], None],
    on_progress: Callable[[int, int], None],
) -> Iterator[tuple[int, ChunkResult]]:
    """Yield each chunk's number and result as it ends. `model` has the run's `prediction_files`."""
    local = [path for path in task.inputs if not is_url(path)]
    _require_visible(local, task.working_folder, "the cluster's head")
    with chdir(task.working_folder):
        listed = list_inputs(task.inputs)
    # A node proves that it sees an input by one of its files, as a mount point may be empty.
    samples = {os.path.dirname(each.items[0]): each.items[0] for each in listed}  # noqa: PTH120
    _require_visible(list(samples.values()), task.working_folder, "the cluster's head")
    chunks = into_chunks(listed)

    # As on one machine, a run that asks for a GPU is used on the CPU where there is none.
    with _unpacked(model) as folder:
        wanted = folder.spec.resources.device
    machine = cluster_machine("cpu" if wanted == "cpu" else "auto", announce)
    per_node = machine.gpus or math.ceil(machine.cores / _MOST_THREADS)
    threads = max(1, machine.cores // per_node)
    gpus, cores = (1, 0) if machine.gpus else (0, threads)
    actor: Any = ray.remote(num_gpus=gpus, num_cpus=cores)(PredictionWorker)
    stored = ray.put(model)

    def start_worker() -> tuple[Any, Any]:
        worker = actor.remote(task)
        return worker, worker.load.remote(stored, list(samples.values()), threads)

    workers = min(len(chunks), machine.nodes * per_node)
    # How many images a table or an archive holds is known only once it has been read.
    sizes = [len(chunk.items) if chunk.kind == "pictures" else 0 for chunk in chunks]
    done, total, reported_at = 0, sum(sizes), time.monotonic()
    on_progress(done, total)
    for number, result in _WorkerPool(chunks, start_worker, announce).results(workers):
        count = len(result.predictions) + len(result.problems)
        done, total = done + count, total + count - sizes[number]
        if done == total or time.monotonic() > reported_at + _REPORT_SECONDS:
            on_progress(done, total)
            reported_at = time.monotonic()
        yield number, result


class PredictionWorker:
    """An actor that loads the model once, and then labels one chunk after another."""

    def __init__(self, task: BatchPrediction) -> None:
        self.task = task

    def load(self, model: Mapping[str, bytes], samples: list[str], threads: int) -> None:
        """Build the model. An error in the constructor would look like a lost worker."""
        node = f"the node {ray.util.get_node_ip_address()}"
        _require_visible(samples, self.task.working_folder, node)
        import torch  # The head starts without it.

        from orchestrator.devices.hardware import best_device
        from orchestrator.inference.predictor import Predictor, read_final_model
        from orchestrator.inference.runtimes import cpu_predictor, has_custom_code

        torch.set_num_threads(threads)
        device = best_device("auto" if ray.get_gpu_ids() else "cpu")
        # A worker ends by being killed, so it reads all that it needs and keeps no files.
        with _unpacked(model) as folder:
            if device.type == "cpu" and not has_custom_code(folder):
                self.predictor = cpu_predictor(folder, threads)
            else:
                self.predictor = Predictor(folder, device, read_final_model(folder))
            self.predictor.reader  # noqa: B018

    def predict(self, chunk: Chunk) -> ChunkResult:
        """Label a chunk, and download its pictures if they are on S3."""
        with chdir(self.task.working_folder):
            return self.predictor.predict_chunk(chunk, self.task.top, self.task.overrides)


@dataclass
class _Call:
    """What a worker is busy with."""

    worker: Any
    chunk: int | None
    """It is None while the worker waits for a node, or loads the model."""
    losses: int
    """How many workers were lost in this one's place, since one of them ended a chunk."""


class _WorkerPool:
    """Hands each chunk to the next free worker, and replaces the workers that are lost."""

    def __init__(
        self,
        chunks: list[Chunk],
        start_worker: Callable[[], tuple[Any, Any]],
        announce: Callable[[str], None],
    ) -> None:
        self.chunks, self.start_worker, self.announce = chunks, start_worker, announce
        self.waiting = deque(range(len(chunks)))
        self.calls: dict[Any, _Call] = {}
        self.lost = 0

    def results(self, workers: int) -> Iterator[tuple[int, ChunkResult]]:
        """Yield each chunk's number and result once, in any order."""
        for _ in range(workers):
            self._add_worker(losses=0)
        while self.calls:
            ready, _ = ray.wait(list(self.calls), timeout=_PATIENCE_SECONDS)
            if not ready:
                if all(call.chunk is None for call in self.calls.values()):
                    self.announce("Waiting for a worker: for the autoscaler, or for other jobs")
                continue
            call = self.calls.pop(ready[0])
            try:
                with explaining_environment():
                    result = ray.get(ready[0])
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None  # Another worker would fail in the same way.
            except ray.exceptions.RayError as error:
                self._replace(call, error)
                continue
            self._hand_on(call.worker, call.losses if call.chunk is None else 0)
            if call.chunk is not None:
                yield call.chunk, result

    def _add_worker(self, losses: int) -> None:
        worker, loading = self.start_worker()
        self.calls[loading] = _Call(worker, None, losses)

    def _hand_on(self, worker: Any, losses: int) -> None:
        """Give a free worker the next chunk, and end the workers for which none is left."""
        if self.waiting:
            number = self.waiting.popleft()
            self.calls[worker.predict.remote(self.chunks[number])] = _Call(worker, number, losses)
        else:
            ray.kill(worker)
        if not self.waiting:
            for loading in [key for key, call in self.calls.items() if call.chunk is None]:
                ray.kill(self.calls.pop(loading).worker)

    def _replace(self, call: _Call, error: Exception) -> None:
        ray.kill(call.worker)  # It may only be out of reach, and would keep its resources.
        if call.losses + 1 == _MOST_LOSSES:
            where = "loading the model"
            if call.chunk is not None:
                where = f"in the chunk that starts with {self.chunks[call.chunk].names[0]}"
            raise WorkerLostError(
                f"{_MOST_LOSSES} workers in a row died, perhaps for lack of memory, the last one "
                f"{where}. {explain(error)}"
            )
        if call.chunk is not None:
            self.waiting.appendleft(call.chunk)
        self.lost += 1
        self.announce(f"A worker was lost ({self.lost} so far); another takes over its pictures")
        self._add_worker(call.losses + 1)


@contextmanager
def _unpacked(model: Mapping[str, bytes]) -> Iterator[RunFolder]:
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as folder:
        for name, content in model.items():
            (file := Path(folder, name)).parent.mkdir(exist_ok=True)
            file.write_bytes(content)
        yield RunFolder(Path(folder))


def _require_visible(paths: list[str], working_folder: str, machine: str) -> None:
    for path in paths:
        place = locate(path) if is_url(path) else Path(working_folder, path)
        try:
            # A broken link is just an unreadable picture.
            if os.path.lexists(place) if isinstance(place, Path) else place.exists():
                continue
            why = ""
        except OSError as error:
            why = f" ({str(error).removeprefix(f'{place}: ')})"
        raise InputError(
            f"{machine} cannot see {place}{why}. With --address, name a folder that all nodes "
            f"mount, or an s3:// URL that they can reach"
        )
