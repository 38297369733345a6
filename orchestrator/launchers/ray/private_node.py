"""Starts the one node of a private Ray, from inside its driver."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module

from orchestrator.launchers.ray import compat, runtime
from orchestrator.launchers.ray.fork_server import start_fork_server
from orchestrator.runs.records.run import Placement

# Only small messages pass through Ray; the images are memory-mapped from the cache.
_OBJECT_STORE_BYTES = 100 * 2**20


def import_ray_libraries() -> None:
    """Import Ray Train and Ray Tune, which both the driver and its forked workers need."""
    with suppress(Exception):  # The call that needs them will meet the same error, and report it.
        import_module("orchestrator.launchers.ray.trainable")


def start_node(placements: Sequence[Placement]) -> None:
    """Start a node that is large enough for any of these placements, and connect to it."""
    os.environ["OMP_NUM_THREADS"] = str(min(each.threads for each in placements))
    if compat.can_fork_workers():
        address = runtime.scratch_folder() / "fork-server"
        start_fork_server(address, partial(_import_for_workers, placements), compat.run_worker)
        compat.start_workers_through_fork_client()
    compat.start_lean_node(
        runtime.scratch_folder(),
        cores=max(each.processes * each.threads for each in placements),
        gpus=max(each.processes * (each.device == "cuda") for each in placements),
        store_bytes=_OBJECT_STORE_BYTES,
    )


def _import_for_workers(placements: Sequence[Placement]) -> None:
    """Import PyTorch in the fork server, while Ray's daemons start."""
    if any(each.device == "cuda" for each in placements):
        return  # An import might start CUDA, which a forked process could then not use.
    runtime.restore_user_home()  # Libraries find their caches when they are imported.
    import_module("orchestrator.launchers.worker")
    if any(each.world_size > 1 and each.runner != "ray_tasks" for each in placements):
        import_module("torch._dynamo")  # `DistributedDataParallel` needs it.
