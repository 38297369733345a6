"""The Tune actor that executes trials, and its executor for trials with several workers.

PyTorch is imported only inside the workers' functions, so Ray's driver starts sooner.
"""

import asyncio
import os
import time
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import ray
from ray import tune

from orchestrator.errors import WORKER_DIED, WorkerLostError, explain
from orchestrator.launchers.ray.head_storage import reachable
from orchestrator.launchers.ray.runtime import restore_user_home, user_callbacks
from orchestrator.launchers.ray.train import run_workers
from orchestrator.runs.folder import RunFolder
from orchestrator.search.executor import TrialExecutor, TrialRequest, TrialResult
from orchestrator.storage.locations import locate

if TYPE_CHECKING:
    from orchestrator.training.distributed import DistributedContext

_IDLE_SECONDS, _POLL_SECONDS = 0.02, 0.2
_DRIVER = -1


class TrialActor(tune.Trainable):
    """Trains one epoch for each of Tune's steps, and keeps its executor from trial to trial."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])

    def setup(self, config: dict[str, Any]) -> None:
        restore_user_home()
        self.folder = reachable(RunFolder(locate(config["run"])))
        self.executor: TrialExecutor | None = None
        self.has_failed = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        """Return the epoch's metrics for Tune, and the whole result for our controller."""
        if self.config["request"] is None:
            time.sleep(_IDLE_SECONDS)
            return {"result": None}
        if self.has_failed and self.executor and self.executor.is_broken:
            os._exit(1)  # The trial is tried again in a new process.
        try:
            self.executor = self.executor or _make_executor(self.folder)
            result = self.executor.step(TrialRequest.model_validate_json(self.config["request"]))
        except Exception as error:
            # If it were raised, Tune would discard this warm actor.
            traceback.print_exc()
            result, self.has_failed = TrialResult.of_failure(error), True
            if self.executor is None:
                # No trial is to blame, so the search ends, and can be resumed.
                result = TrialResult(outcome="aborted", error=explain(error))
        epochs = result.history.epochs if result.history and not result.error else []
        metrics = epochs[-1].model_dump() if epochs else {}
        return {**metrics, "result": result.model_dump_json()}

    def cleanup(self) -> None:
        if isinstance(self.executor, WorkerGroup):
            self.executor.shutdown()


def _make_executor(folder: RunFolder) -> TrialExecutor:
    placement = folder.manifest().placement
    if placement.trial_workers > 1:
        return WorkerGroup(folder)
    import torch

    from orchestrator.search.runner import TrialRunner
    from orchestrator.training.distributed import DistributedContext

    device = torch.device("cuda:0" if placement.device == "cuda" else "cpu")
    return TrialRunner(folder, DistributedContext(device), user_callbacks())


class _Queues:
    """An actor that holds a queue of messages for each rank, and one for the driver."""

    def __init__(self) -> None:
        self.queues: dict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def send(self, ranks: list[int], message: Any) -> None:
        for rank in ranks:
            self.queues[rank].put_nowait(message)

    async def receive(self, rank: int) -> Any:
        return await self.queues[rank].get()


class WorkerGroup(TrialExecutor):
    """A Ray Train run whose workers train one trial after another, each with a `TrialRunner`.

    They wait for a request between epochs. So a trial is stopped by sending no more, which leaks
    nothing, and the next trial does not pay for Train's start.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.placement = folder, folder.manifest().placement
        self.ranks = list(range(self.placement.trial_workers))
        self.run: Future[None] | None = None

    @property
    def is_broken(self) -> bool:
        return False  # After a failure, the next request starts new workers.

    def step(self, request: TrialRequest) -> TrialResult:
        if self.run is None or self.run.done():
            self.queues: Any = ray.remote(num_cpus=0)(_Queues).remote()
            work = partial(_serve, self.queues, self.folder)
            self.run = ThreadPoolExecutor(1).submit(run_workers, work, self.placement)
        self.queues.send.remote(self.ranks, request)
        answer = self.queues.receive.remote(_DRIVER)
        while not ray.wait([answer], timeout=_POLL_SECONDS)[0]:
            if self.run.done():
                ray.kill(self.queues)
                self.run.result()  # This raises what ended the run.
        try:
            return cast("TrialResult", ray.get(answer))
        except ray.exceptions.RayActorError:
            self.run = None  # Its workers fail as they next ask for a request.
            raise WorkerLostError(WORKER_DIED) from None

    def shutdown(self) -> None:
        """End the workers, and wait until Ray Train has released their resources."""
        if self.run and not self.run.done():
            self.queues.send.remote(self.ranks, None)
            self.run.exception()


def _serve(queues: Any, folder: RunFolder, context: "DistributedContext") -> None:
    from orchestrator.search.runner import TrialRunner

    runner = TrialRunner(reachable(folder), context, user_callbacks())
    while request := ray.get(queues.receive.remote(context.rank)):
        result = runner.step(request)
        if context.is_main_process:
            queues.send.remote([_DRIVER], result)
