"""Trains on a Ray cluster, from inside a job on its head. The head itself trains nothing."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.background import repeating
from orchestrator.data.cache import load_entry, publish
from orchestrator.data.cache_folder import cache_root
from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import DecodedData
from orchestrator.data.shard_decoding import Cluster, NodeTask
from orchestrator.errors import SpecError, WriteError
from orchestrator.launchers.base import Finalize, Launcher, Task
from orchestrator.launchers.jobs import STORAGE_VARIABLE, Submission, data_archive
from orchestrator.launchers.placement import Machine, choose_placement, local_machine
from orchestrator.launchers.ray.cluster_size import cluster_machine, live_nodes
from orchestrator.launchers.ray.compat import is_group_of_job
from orchestrator.launchers.ray.decoding import decode_on_nodes
from orchestrator.launchers.ray.head_storage import reachable, serving
from orchestrator.launchers.ray.runtime import run_on_ray, run_tasks_on_ray, scratch_folder
from orchestrator.launchers.ray.tasks import marker_in, one_worker, result_of, sees_storage
from orchestrator.loggers.trackers import require_lasting_storage
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Notice, Placement, Result, RunPlan
from orchestrator.spec.root import Spec
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import Location, locate
from orchestrator.training.plan import decode_data

if TYPE_CHECKING:
    from orchestrator.training.speed import Speed

_DATA_FOLDER = ".orchestrator-data"
_WATCH_SECONDS = 2
_RISING_PRECISION = ("fp32", "fp16", "bf16")


def join_cluster() -> Path:
    """Connect to the Ray that runs on this node, and return the node's log folder."""
    context: Any = ray.init(address="auto", log_to_driver=False)
    return Path(context.address_info["session_dir"]) / "logs"


class RayClusterLauncher(Launcher):
    """Uses the cluster that this process has joined, and calls `announce` when it has to wait."""

    has_users_environment = False
    storage: Location
    """The folder that holds the run or the sweep, as `prepare` was told."""

    def __init__(self, submission: Submission | None, announce: Callable[[str], None]) -> None:
        self.submission, self.announce = submission, announce

    def load_data(
        self, spec: Spec, on_progress: OnProgress, parent: Location | None
    ) -> DecodedData:
        assert parent  # A job always makes a run.
        sent = self.submission.entry_for(spec) if self.submission else None
        if sent and (key := sent.carried_data):
            shutil.unpack_archive(data_archive(key), source := scratch_folder())
            if decoded := load_entry(key, source, with_shards=True):
                return decoded
        path = spec.data.path and locate(spec.data.path)
        if isinstance(path, Path) and not path.exists():
            why = sent and sent.why_not_carried
            raise SpecError(
                "data.path",
                f"the cluster's head has no {path}{f', and {why}' if why else ''}. Put the data on "
                f"S3 or on the head, and name that place here",
            )

        def run(tasks: Sequence[NodeTask]) -> Iterator[Any]:
            # This waits for machines that are joining, and refuses a cluster that cannot train.
            cluster_machine(spec.resources.device, self.announce)
            return decode_on_nodes(tasks, parent, self._must_be_shared(parent), self.announce)

        return decode_data(spec, on_progress, Cluster(parent / _DATA_FOLDER, run))

    def prepare(self, spec: Spec, plan: RunPlan, parent: Location) -> tuple[Placement, str | None]:
        if not self.has_users_environment:
            require_lasting_storage(spec)
        self.storage = parent
        machine = cluster_machine(spec.resources.device, self.announce)
        # Only a live node can say which precisions it has, so the draft asks for none.
        train = spec.train.model_copy(update={"precision": "auto"})
        draft = choose_placement(spec.model_copy(update={"train": train}), plan.data, machine)
        with marker_in(parent) as marker:
            seen, see_storage = zip(*self._inspect_nodes(draft, marker), strict=True)
        if not all(see_storage):
            self.announce(f"The nodes do not share {parent}, so they reach it through the head")
        precision = min((each.precision for each in seen), key=_RISING_PRECISION.index)
        names = ", ".join(sorted({each.hardware for each in seen}))
        memory = min(each.memory for each in seen)
        machine = replace(machine, hardware=names, precision=precision, memory=memory)

        def time_on_a_worker(*arguments: Any) -> int:
            task = ray.remote(max_calls=1, **one_worker(draft))(_time_world_size)
            with _reporting_waits(draft, self.announce):
                return int(result_of(task.remote(*arguments)))

        placement = choose_placement(spec, plan.data, machine, time_on_a_worker)
        publish(cache_root() / str(plan.data.cache_key), parent / _DATA_FOLDER)
        return placement, str(parent / _DATA_FOLDER)

    def measure_speed(self, placement: Placement) -> "Speed":
        task = ray.remote(max_calls=1, **one_worker(placement))(_measure_on_worker)
        with _reporting_waits(placement, self.announce):
            return result_of(task.remote(placement))  # type: ignore[no-any-return]

    def run(self, folder: RunFolder, finalize: Finalize) -> Result:
        placement = folder.manifest().placement

        def announce(text: str) -> None:
            with suppress(WriteError):
                write_record(folder.notice_file, Notice(text=text), durable=False)

        with self._training(placement, announce):
            run_on_ray(folder)
            # A worker does this, as a small head would take long over the test set.
            task = ray.remote(max_calls=1, **one_worker(placement))(_finalize_on_worker)
            return result_of(task.remote(folder, finalize))  # type: ignore[no-any-return]

    def run_tasks(self, tasks: Sequence[Task], placement: Placement) -> list[str | None]:
        with self._training(placement, self.announce):
            return run_tasks_on_ray(tasks, placement)

    @contextmanager
    def _training(self, placement: Placement, announce: Callable[[str], None]) -> Iterator[None]:
        try:
            with self._serving_storage(), _reporting_waits(placement, announce):
                yield
        except KeyboardInterrupt:
            ray.shutdown()  # The workers must stop writing before the result is.
            raise

    def _serving_storage(self) -> AbstractContextManager[None]:
        return serving(self.storage)

    def _must_be_shared(self, storage: Location) -> bool:
        """Storage that someone has named is meant to be shared, so a missing mount is a fault."""
        is_named = self.submission and (self.submission.storage or os.environ.get(STORAGE_VARIABLE))
        return bool(is_named) or not isinstance(storage, Path)

    def _inspect_nodes(self, draft: Placement, marker: Location) -> list[tuple[Machine, bool]]:
        """Describe the nodes that are up or, if none is, the first that the autoscaler adds."""
        on_gpus, inspect = draft.device == "cuda", ray.remote(max_calls=1)(_inspect)
        arguments = marker, self._must_be_shared(marker.parent), on_gpus
        up = [node for node, has in live_nodes().items() if (has.gpus if on_gpus else has.cores)]
        if up:
            # These tasks ask for no resources, so that a busy node answers too.
            pins = (NodeAffinitySchedulingStrategy(node, soft=False) for node in up)
            tasks = [inspect.options(num_cpus=0, scheduling_strategy=pin) for pin in pins]
            calls = [task.remote(*arguments) for task in tasks]
            seen = []
            for call in calls:
                with suppress(ray.exceptions.RayError):  # It has just gone.
                    seen.append(result_of(call))
            if seen:
                return seen
        # Asking once for each worker starts all the nodes at the same time.
        wanted = range(draft.workers * draft.trial_workers)
        calls = [inspect.options(**one_worker(draft)).remote(*arguments) for _ in wanted]
        with _reporting_waits(draft, self.announce):
            (first,), others = ray.wait(calls)
        for call in others:
            ray.cancel(call)
        return [result_of(first)]


def _inspect(marker: Location, must_be_shared: bool, on_gpus: bool) -> tuple[Machine, bool]:
    """Describe this node, and tell whether it sees the run storage."""
    is_shared = sees_storage(marker, must_be_shared)
    return local_machine("gpu" if on_gpus else "cpu"), is_shared


def _measure_on_worker(placement: Placement) -> "Speed":
    import torch  # The head starts without it.

    from orchestrator.training.speed import measure_speed

    torch.set_num_threads(placement.threads)
    return measure_speed(placement.device, placement.precision)


def _time_world_size(spec: Spec, data: DataSummary, machine: Machine) -> int:
    from orchestrator.launchers.world_size import time_world_size  # It needs PyTorch.

    return time_world_size(spec, data, machine)


def _finalize_on_worker(folder: RunFolder, finalize: Finalize) -> Result:
    import torch  # The head starts without it.

    folder = reachable(folder)
    torch.set_num_threads(folder.manifest().placement.threads)
    return finalize(folder)


def _reporting_waits(
    placement: Placement, announce: Callable[[str], None]
) -> AbstractContextManager[None]:
    said, before = "", ""

    def check() -> None:
        nonlocal said, before
        # Only what lasts for two checks is a wait.
        if (now := _describe_wait(placement)) == before != said:
            announce((said := now) or "The workers are there")
        before = now

    return repeating(check, _WATCH_SECONDS)


def _describe_wait(placement: Placement) -> str:
    kind, noun = ("GPU", "GPUs") if placement.device == "cuda" else ("CPU", "cores")
    per_worker = 1 if kind == "GPU" else placement.threads
    needed = (placement.least_workers or placement.world_size) * per_worker
    if (up := int(ray.cluster_resources().get(kind, 0))) < needed:
        return f"Waiting for the autoscaler: {up} of the {needed} {noun} that are needed are up"
    job = ray.get_runtime_context().get_job_id()
    states = {
        each["state"]
        for key, each in ray.util.placement_group_table().items()
        if is_group_of_job(key, job)
    }
    if "PENDING" in states and "CREATED" not in states:
        return f"Waiting for the autoscaler, or for other jobs to free {needed} {noun}"
    return ""
