"""Holds our uses of Ray Core's private switches. Importing this does not import Ray."""

import argparse
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from orchestrator.launchers.ray import fork_client

PRIVATE_NODE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds Ray to loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` would upload the current folder.
    "RAY_worker_niceness": "0",  # Or any other program would starve the training.
    # Train's and Tune's actors have environments of their own, and never get such a worker.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # The raylet often tries its object store's socket too early, and would then sleep for 1 s.
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "200",
    "RAY_preload_python_modules": "orchestrator.launchers.ray.preload",
}
# Even with the dashboard off, Ray starts its process, for usage statistics, and waits for it.
_UNUSED_DAEMONS = ("start_api_server", "start_monitor", "start_log_monitor")


def disable_cloud_probe(home: Path) -> None:
    """Write the file without which Ray asks the clouds' metadata services where it runs."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


def start_lean_node(scratch: Path, *, cores: int, gpus: int, store_bytes: int) -> None:
    """Start Ray without its dashboard, autoscaler, log monitor or metrics server."""
    import ray
    from ray._private.node import Node
    from ray._private.services import wait_for_node

    def start_and_wait(node: Any, start: Any = Node.start_ray_processes) -> None:
        """Ray itself would look for the new node only once a second."""
        start(node)
        wait_for_node(node.gcs_address, node.plasma_store_socket_name)

    Node.start_ray_processes = start_and_wait  # type: ignore[method-assign]
    for method in _UNUSED_DAEMONS:
        setattr(Node, method, lambda *_, **__: None)
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
    ray.init(
        address="local",
        num_cpus=cores,
        num_gpus=gpus,
        object_store_memory=store_bytes,
        include_dashboard=False,
        _temp_dir=str(scratch),
    )


def can_fork_workers() -> bool:
    """Tell whether a fork of a process that has imported Ray can become a worker.

    Ray 2.59 reads a worker's job ID at import, and macOS's system libraries do not survive a fork.
    """
    import ray

    return sys.platform == "linux" and tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61)


def start_workers_through_fork_client() -> None:
    """Make a Ray that starts after this call run our script in place of its `setup_worker.py`."""
    from ray._private import ray_constants

    own = Path(ray_constants.__file__).with_name("workers") / ray_constants.SETUP_WORKER_FILENAME
    os.environ[fork_client.SCRIPT_VARIABLE] = str(own)
    ray_constants.SETUP_WORKER_FILENAME = fork_client.__file__


def run_worker(arguments: list[str]) -> None:
    """Do what `setup_worker.py` does with these arguments, but stay in this process.

    Of a runtime environment, it applies only the variables, as Train and Tune ask for no more.
    """
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    options, sys.argv = parser.parse_known_args(arguments)
    os.environ.update(json.loads(options.context or "{}").get("env_vars", {}))
    runpy.run_path(sys.argv[0], run_name="__main__")


def logs_in(scratch: Path) -> Path:
    """Return the log folder of the Ray that was started in `scratch`."""
    return scratch / "session_latest" / "logs"


def is_group_of_job(placement_group_id: str, job_id: str) -> bool:
    """Tell whether a job made a placement group, which Ray's table of them does not say."""
    return placement_group_id.endswith(job_id)


def kuberay_autoscaler_config(name: str, namespace: str) -> dict[str, Any]:
    """Ask Kubernetes for a RayCluster, and read it as KubeRay's autoscaler does, if it has one."""
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    cluster = node_provider.KubernetesHttpApiClient(namespace).get(f"rayclusters/{name}")
    if not all(map(cluster["spec"].get, ("enableInTreeAutoscaling", "workerGroupSpecs"))):
        return {}
    return autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
