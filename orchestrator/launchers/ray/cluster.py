"""Trains on a Ray cluster, from inside a job on its head. The head itself trains nothing."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.background import repeating
from orchestrator.data.cache import cache_root, load_entry, publish
from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import Decoded
from orchestrator.errors import InputError, OrchestratorError, SpecError, WriteError
from orchestrator.launchers.base import Finalize, Launcher
from orchestrator.launchers.jobs import DATA_ARCHIVE, STORAGE_VARIABLE, Submission
from orchestrator.launchers.placement import Machine, choose_placement, local_machine
from orchestrator.launchers.ray.compat import is_group_of_job
from orchestrator.launchers.ray.nodes import cluster_machine, live_nodes
from orchestrator.launchers.ray.runtime import run_on_ray, scratch_folder
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Notice, Placement, Result, RunPlan
from orchestrator.spec.root import Spec
from orchestrator.storage.files import write_record, write_text
from orchestrator.storage.locations import Location, locate

_DATA_FOLDER = ".orchestrator-data"
_WATCH_SECONDS = 2
_RISING_PRECISION = ("fp32", "fp16", "bf16")


class RayClusterLauncher(Launcher):
    """Uses the cluster that this process has joined, and calls `announce` when it has to wait."""

    def __init__(self, submission: Submission | None, announce: Callable[[str], None]) -> None:
        self.submission, self.announce = submission, announce

    def load_data(self, spec: Spec, on_progress: OnProgress) -> Decoded:
        if self.submission and (key := self.submission.carried_data):
            shutil.unpack_archive(DATA_ARCHIVE, source := scratch_folder())
            if decoded := load_entry(key, source):
                return decoded
        path = spec.data.path and locate(spec.data.path)
        if isinstance(path, Path) and not path.exists():
            why = self.submission and self.submission.why_not_carried
            raise SpecError(
                "data.path",
                f"the cluster's head has no {path}{f', and {why}' if why else ''}. Put the data on "
                f"S3 or on the head, and name that place here",
            )
        return super().load_data(spec, on_progress)

    def prepare(self, spec: Spec, plan: RunPlan, parent: Location) -> tuple[Placement, str | None]:
        machine = cluster_machine(spec.resources.device, self.announce)
        any_precision = spec.model_copy(
            update={"train": spec.train.model_copy(update={"precision": "auto"})}
        )
        draft = choose_placement(any_precision, plan.data, machine)
        with _marker_in(parent) as marker:
            seen = self._inspect_nodes(draft, marker)
        precision = min((each.precision for each in seen), key=_RISING_PRECISION.index)
        names = ", ".join(sorted({each.hardware for each in seen}))
        memory = min(each.memory for each in seen)
        machine = replace(machine, hardware=names, precision=precision, memory=memory)
        placement = choose_placement(spec, plan.data, machine)
        publish(cache_root() / str(plan.data.cache_key), parent / _DATA_FOLDER)
        return placement, str(parent / _DATA_FOLDER)

    def run(self, folder: RunFolder, finalize: Finalize) -> Result:
        placement = folder.manifest().placement

        def announce(text: str) -> None:
            with suppress(WriteError):
                write_record(folder.notice_file, Notice(text=text), durable=False)

        try:
            with _reporting_waits(placement, announce):
                run_on_ray(folder)
                # A worker does this, as a small head would take long over the test set.
                task = ray.remote(max_calls=1, **_one_worker(placement))(_finalize_on_worker)
                return _result_of(task.remote(folder, finalize))  # type: ignore[no-any-return]
        except KeyboardInterrupt:
            ray.shutdown()  # The workers must stop writing before the result is.
            raise

    def _inspect_nodes(self, draft: Placement, marker: Location) -> list[Machine]:
        """Describes the nodes that are up or, if none is, the first that the autoscaler adds."""
        on_gpus, inspect = draft.device == "cuda", ray.remote(max_calls=1)(_inspect)
        up = [node for node, has in live_nodes().items() if (has.gpus if on_gpus else has.cores)]
        if up:
            # These tasks ask for no resources, so that a busy node answers too.
            strategies = (NodeAffinitySchedulingStrategy(node, soft=False) for node in up)
            calls = [
                inspect.options(num_cpus=0, scheduling_strategy=at).remote(marker, on_gpus)
                for at in strategies
            ]
            seen = []
            for call in calls:
                with suppress(ray.exceptions.RayError):  # It has just gone.
                    seen.append(_result_of(call))
            if seen:
                return seen
        # Asking once for each worker starts all the nodes at the same time.
        wanted = range(draft.workers * draft.trial_workers)
        calls = [inspect.options(**_one_worker(draft)).remote(marker, on_gpus) for _ in wanted]
        with _reporting_waits(draft, self.announce):
            (first,), others = ray.wait(calls)
        for call in others:
            ray.cancel(call)
        return [_result_of(first)]


def _one_worker(placement: Placement) -> dict[str, Any]:
    on_gpu = placement.device == "cuda"
    return {"num_gpus": 1, "num_cpus": 0} if on_gpu else {"num_cpus": placement.threads}


def _result_of(call: Any) -> Any:
    """Waits for a task, and raises its error without Ray's wrapper."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from (None if isinstance(error.cause, OrchestratorError) else error)


@contextmanager
def _marker_in(parent: Location) -> Iterator[Location]:
    """Writes a file by which a node can tell that it sees the run storage."""
    marker = parent / f".shared-{secrets.token_hex(8)}"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        write_text(marker, "")
    except (OSError, WriteError) as error:
        raise InputError(f"the cluster's head cannot store runs in {parent}: {error}") from None
    try:
        yield marker
    finally:
        marker.unlink()


def _inspect(marker: Location, on_gpus: bool) -> Machine:
    with suppress(OSError):
        if marker.exists():
            return local_machine("gpu" if on_gpus else "cpu")
    raise InputError(
        f"the node {ray.util.get_node_ip_address()} cannot see {marker.parent}, where the run "
        f"would be stored. Name a folder that all nodes mount, or an s3:// URL that they can "
        f"reach, with --storage or with {STORAGE_VARIABLE} on the head"
    )


def _finalize_on_worker(folder: RunFolder, finalize: Finalize) -> Result:
    import torch  # The head starts without it.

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
    needed = (placement.least_workers or placement.team) * per_worker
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
