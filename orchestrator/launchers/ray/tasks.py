"""Waits for plain Ray tasks on a cluster, and lets them check that they see the run storage."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from orchestrator.errors import InputError, OrchestratorError, WriteError
from orchestrator.launchers.jobs import STORAGE_VARIABLE
from orchestrator.runs.records.run import Placement
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location


def one_worker(placement: Placement) -> dict[str, Any]:
    """Return the options with which a task reserves what one of the placement's workers has."""
    on_gpu = placement.device == "cuda"
    return {"num_gpus": 1, "num_cpus": 0} if on_gpu else {"num_cpus": placement.threads}


def result_of(call: Any) -> Any:
    """Wait for a task, and raise its error without Ray's wrapper."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from (None if isinstance(error.cause, OrchestratorError) else error)


@contextmanager
def marker_in(parent: Location) -> Iterator[Location]:
    """Write a file by which a node can tell that it sees the run storage."""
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


def require_storage(marker: Location) -> None:
    """Refuse the job if this node cannot see the head's marker."""
    with suppress(OSError):
        if marker.exists():
            return
    raise InputError(
        f"the node {ray.util.get_node_ip_address()} cannot see {marker.parent}, where the run "
        f"would be stored. Name a folder that all nodes mount, or an s3:// URL that they can "
        f"reach, with --storage or with {STORAGE_VARIABLE} on the head"
    )
