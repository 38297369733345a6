"""Holds our uses of Ray Core's private switches. Importing this does not import Ray."""

import sys
from pathlib import Path
from typing import Any

PRIVATE_NODE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds Ray to loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` would upload the current folder.
    "RAY_worker_niceness": "0",  # Or any other program would starve the training.
    # Train's and Tune's actors have environments of their own, and never get such a worker.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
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
