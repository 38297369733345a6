"""Every use of a part of Ray that is not its public API. pyproject.toml pins Ray's version."""

import sys
from typing import Any


def start_without_dashboard() -> None:
    """Call before `ray.init`.

    Even with the dashboard off, Ray starts its process, for usage statistics, and waits for it.
    And where `ray[default]` is installed, each node's agent serves metrics.
    """
    from ray._private.node import Node

    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]


def data_parallel_trainer() -> Any:
    """`TorchTrainer` without its process group, and without PyTorch in the driver."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    return DataParallelTrainer


def is_dead_worker(error: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    return isinstance(error, WorkerHealthCheckFailedError)
