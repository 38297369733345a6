"""A run that is carried out on a cluster, from a job on its head."""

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
from orchestrator.launchers.local import LocalLauncher
from orchestrator.launchers.machine import Machine, this_machine
from orchestrator.launchers.placement import place
from orchestrator.launchers.ray.compat import is_group_of_job
from orchestrator.launchers.ray.dispatch import run_on_ray
from orchestrator.launchers.ray.job_messages import DATA_ARCHIVE, STORAGE_VARIABLE, Submission
from orchestrator.launchers.ray.nodes import cluster_machine, live_nodes
from orchestrator.launchers.ray.session import scratch_folder
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Notice, Placement, Result, RunPlan
from orchestrator.spec.root import Spec
from orchestrator.storage.files import write_record, write_text
from orchestrator.storage.locations import Location, locate

_DATA_FOLDER = ".orchestrator-data"
_WATCH_SECONDS = 2
_RISING_PRECISION = ("fp32", "fp16", "bf16")


class RayClusterLauncher(LocalLauncher):
    def __init__(self, submission: Submission | None, announce: Callable[[str], None]) -> None:
        self.submission, self.announce = submission, announce

    def decode(self, spec: Spec, on_progress: OnProgress) -> Decoded:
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
        return super().decode(spec, on_progress)

    def prepare(
        self, spec: Spec, outline: RunPlan, parent: Location
    ) -> tuple[Placement, str | None]:
        machine = cluster_machine(spec.resources.device, self.announce)
        any_precision = spec.model_copy(
            update={"train": spec.train.model_copy(update={"precision": "auto"})}
        )
        draft = place(any_precision, outline.data, machine)
        with _marker_in(parent) as marker:
            seen = self._inspect_nodes(draft, marker)
        precision = min((each.precision for each in seen), key=_RISING_PRECISION.index)
        names = ", ".join(sorted({each.hardware for each in seen}))
        memory = min(each.memory for each in seen)
        machine = replace(machine, hardware=names, precision=precision, memory=memory)
        placement = place(spec, outline.data, machine)
        publish(cache_root() / str(outline.data.cache_key), parent / _DATA_FOLDER)
        return placement, str(parent / _DATA_FOLDER)

    def train_and_finalize(self, folder: RunFolder) -> Result:
        placement = folder.manifest().placement

        def announce(text: str) -> None:
            with suppress(WriteError):
                write_record(folder.notice_file, Notice(text=text), durable=False)

        try:
            with _reporting_waits(placement, announce):
                run_on_ray(folder)
                # On a worker, as a small head would take long over the test set.
                concluding = ray.remote(max_calls=1, **_one_worker(placement))(_finalize)
                return _result_of(concluding.remote(folder))  # type: ignore[no-any-return]
        except KeyboardInterrupt:
            ray.shutdown()  # The workers must stop writing before the result is.
            raise

    def _inspect_nodes(self, draft: Placement, marker: Location) -> list[Machine]:
        """Those that are up or, if none is, the first that the autoscaler brings."""
        on_gpus, inspect = draft.device == "cuda", ray.remote(max_calls=1)(_inspect)
        up = [node for node, has in live_nodes().items() if (has.gpus if on_gpus else has.cores)]
        if up:
            # Without resources, so that a busy node answers too.
            places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in up)
            calls = [
                inspect.options(num_cpus=0, scheduling_strategy=at).remote(marker, on_gpus)
                for at in places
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
    return (
        {"num_gpus": 1, "num_cpus": 0}
        if placement.device == "cuda"
        else {"num_cpus": placement.threads}
    )


def _result_of(call: Any) -> Any:
    """Our own errors come back as they were raised."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from (None if isinstance(error.cause, OrchestratorError) else error)


@contextmanager
def _marker_in(parent: Location) -> Iterator[Location]:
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
            return this_machine("gpu" if on_gpus else "cpu")
    raise InputError(
        f"the node {ray.util.get_node_ip_address()} cannot see {marker.parent}, where the run "
        f"would be stored. Name a folder that all nodes mount, or an s3:// URL that they can "
        f"reach, with --storage or with {STORAGE_VARIABLE} on the head"
    )


def _finalize(folder: RunFolder) -> Result:
    import torch

    from orchestrator.launchers.finalize import finalize

    torch.set_num_threads(folder.manifest().placement.threads)
    return finalize(folder)


def _reporting_waits(
    placement: Placement, announce: Callable[[str], None]
) -> AbstractContextManager[None]:
    said, before = "", ""

    def look() -> None:
        nonlocal said, before
        # Only what lasts for two looks is a wait.
        if (now := _wait_for(placement)) == before != said:
            announce((said := now) or "The workers are there")
        before = now

    return repeating(look, _WATCH_SECONDS)


def _wait_for(placement: Placement) -> str:
    kind, noun = ("GPU", "GPUs") if placement.device == "cuda" else ("CPU", "cores")
    needed = (placement.least_workers or placement.team) * (
        1 if kind == "GPU" else placement.threads
    )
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
