"""Waits for plain Ray tasks on a cluster, explains their errors, and checks the run storage."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from orchestrator.errors import InputError, OrchestratorError, WriteError
from orchestrator.launchers.jobs import STORAGE_VARIABLE
from orchestrator.launchers.ray.cluster_check import describe_failed_setup
from orchestrator.runs.records.run import Placement
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location

_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '([\w.]+)'")


def one_worker(placement: Placement) -> dict[str, Any]:
    """Return the options with which a task reserves what one of the placement's workers has."""
    on_gpu = placement.device == "cuda"
    return {"num_gpus": 1, "num_cpus": 0} if on_gpu else {"num_cpus": placement.threads}


def result_of(call: Any) -> Any:
    """Wait for a task, and raise its error without Ray's wrapper."""
    try:
        with explaining_environment():
            return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from (None if isinstance(error.cause, OrchestratorError) else error)


@contextmanager
def explaining_environment() -> Iterator[None]:
    """Refuse the job if a node lacks a package. Another try would fail in the same way."""
    try:
        yield
    except ray.exceptions.RuntimeEnvSetupError as error:
        raise InputError(describe_failed_setup("a node", str(error))) from None
    except (ray.exceptions.RayTaskError, ray.exceptions.RayActorError) as error:
        # Where Ray itself imports our code, it passes the error on as text.
        missing = _MISSING_MODULE.search(str(error))
        if missing and not isinstance(getattr(error, "cause", None), OrchestratorError):
            raise InputError(
                f"a node has no Python module '{missing[1]}'. A job adds only the dependencies "
                f"of this package that the head lacks, so install it on every node"
            ) from None
        raise


def job_marker(parent: Location) -> Location:
    """Return the name of the file that `marker_in` writes, which every node of a job can tell."""
    context = ray.get_runtime_context()
    return parent / f".shared-{context.get_session_name()}-{context.get_job_id()}"


@contextmanager
def marker_in(parent: Location) -> Iterator[Location]:
    """Write a file by which a node can tell that it sees the run storage."""
    marker = job_marker(parent)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        write_text(marker, "")
    except (OSError, WriteError) as error:
        raise InputError(f"the cluster's head cannot store runs in {parent}: {error}") from None
    try:
        yield marker
    finally:
        marker.unlink()


def sees_storage(marker: Location, is_required: bool) -> bool:
    """Tell whether this node sees the head's marker, or refuse the job if it must and does not."""
    with suppress(OSError):
        if marker.exists():
            return True
    if not is_required:
        return False
    raise InputError(
        f"the node {ray.util.get_node_ip_address()} cannot see {marker.parent}, where the run "
        f"would be stored. Name a folder that all nodes mount, or an s3:// URL that they can "
        f"reach, with --storage or with {STORAGE_VARIABLE} on the head"
    )
