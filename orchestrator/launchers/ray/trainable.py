"""A Ray Train run that trains one trial after another, for trials with several workers.

Its workers wait for an order between epochs. So a trial is stopped by sending no more, which leaks
nothing, and the next trial does not pay for Train's start.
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
from orchestrator.launchers.ray.session import restore_user_home
from orchestrator.launchers.ray.train import run_workers
from orchestrator.runs.folder import RunFolder
from orchestrator.search.messages import TrialRequest, TrialResult
from orchestrator.storage.locations import locate

if TYPE_CHECKING:
    from orchestrator.search.runner import TrialRunner

_IDLE_SECONDS = 0.02
if TYPE_CHECKING:
    from orchestrator.training.distributed import DistributedContext

_DRIVER = -1
_POLL_SECONDS = 0.2


class TrialActor(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])

    def setup(self, config: dict[str, Any]) -> None:
        restore_user_home()
        self.folder = RunFolder(locate(config["run"]))
        self.worker: WorkerGroup | TrialRunner | None = None
        self.has_failed = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        if self.config["order"] is None:
            time.sleep(_IDLE_SECONDS)
            return {"report": None}
        if (
            self.has_failed
            and not isinstance(self.worker, WorkerGroup | None)
            and self.worker.is_broken
        ):
            os._exit(1)  # The trial is tried again in a new process.
        try:
            self.worker = self.worker or _make_executor(self.folder)
            report = self.worker.step(TrialRequest.model_validate_json(self.config["order"]))
        except Exception as error:
            # Reported and not raised: Tune would discard this warm actor.
            traceback.print_exc()
            report, self.has_failed = TrialResult.of_failure(error), True
            if self.worker is None:
                # No trial is to blame, so the search ends, and can be resumed.
                report = TrialResult(outcome="aborted", error=explain(error))
        return {"report": report.model_dump_json()}

    def cleanup(self) -> None:
        if isinstance(self.worker, WorkerGroup):
            self.worker.dismiss()


def _make_executor(folder: RunFolder) -> "WorkerGroup | TrialRunner":
    placement = folder.manifest().placement
    if placement.trial_workers > 1:
        return WorkerGroup(folder)
    # Imported here, so that Ray's driver never loads PyTorch.
    import torch

    from orchestrator.search.runner import TrialRunner
    from orchestrator.training.distributed import DistributedContext

    return TrialRunner(
        folder, DistributedContext(torch.device("cuda:0" if placement.device == "cuda" else "cpu"))
    )


class _Mailbox:
    def __init__(self) -> None:
        self.queues: dict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def send(self, ranks: list[int], message: Any) -> None:
        for rank in ranks:
            self.queues[rank].put_nowait(message)

    async def receive(self, rank: int) -> Any:
        return await self.queues[rank].get()


class WorkerGroup:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.placement = folder, folder.manifest().placement
        self.ranks = list(range(self.placement.trial_workers))
        self.run: Future[None] | None = None

    def step(self, order: TrialRequest) -> TrialResult:
        """Raises what ended the run, if it ends. The next order then starts another."""
        if self.run is None or self.run.done():
            self.mailbox: Any = ray.remote(num_cpus=0)(_Mailbox).remote()
            work = partial(_serve, self.mailbox, self.folder)
            self.run = ThreadPoolExecutor(1).submit(run_workers, work, self.placement)
        self.mailbox.send.remote(self.ranks, order)
        answer = self.mailbox.receive.remote(_DRIVER)
        while not ray.wait([answer], timeout=_POLL_SECONDS)[0]:
            if self.run.done():
                ray.kill(self.mailbox)
                self.run.result()
        try:
            return cast("TrialResult", ray.get(answer))
        except ray.exceptions.RayActorError:
            self.run = None  # Its workers fail as they next ask the mailbox.
            raise WorkerLostError(WORKER_DIED) from None

    def dismiss(self) -> None:
        if self.run and not self.run.done():
            self.mailbox.send.remote(self.ranks, None)
            self.run.exception()  # Waits until Train has given its resources back.


def _serve(mailbox: Any, folder: RunFolder, team: "DistributedContext") -> None:
    from orchestrator.search.runner import TrialRunner

    runner = TrialRunner(folder, team)
    while order := ray.get(mailbox.receive.remote(team.rank)):
        report = runner.step(order)
        if team.is_main_process:
            mailbox.send.remote([_DRIVER], report)
