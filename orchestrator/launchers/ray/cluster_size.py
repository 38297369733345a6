"""Works out how many cores and GPUs a Ray cluster has, counting what its autoscaler can add."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ray
import requests
from ruamel.yaml import YAML

from orchestrator.errors import SpecError, explain
from orchestrator.launchers.placement import Machine
from orchestrator.launchers.ray.compat import kuberay_autoscaler_config

_JOINING_SECONDS = 900
_UNKNOWN_MEMORY = 10**15
_MOST_NODES = 1000  # A KubeRay group without `maxReplicas` may have two billion.
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def cluster_machine(
    wanted: Literal["auto", "cpu", "gpu"], announce: Callable[[str], None]
) -> Machine:
    """Describe the cluster as equal nodes, leaving open what only a live node can tell."""
    sizes = _possible_nodes(_autoscaler_config(announce))
    with_gpus = [size for size in sizes.elements() if size.gpus and wanted != "cpu"]
    usable = with_gpus or [size for size in sizes.elements() if size.cores]
    if not usable or (wanted == "gpu" and not with_gpus):
        cores = sum(size.cores for size in usable)
        raise SpecError(
            "resources.device",
            f"asks for a {'GPU' if wanted == 'gpu' else 'core'}; the cluster can have {cores} "
            f"cores and no GPU. Add such a node type to its config, or set this to auto",
        )
    # A larger node counts as several of the smallest.
    cores = max(1, min(size.cores for size in usable))
    gpus = min((size.gpus for size in with_gpus), default=0)
    nodes = sum(size.gpus // gpus if gpus else size.cores // cores for size in usable)
    device: Literal["cpu", "cuda"] = "cuda" if gpus else "cpu"
    return Machine(device, "", "bf16", cores, gpus, _UNKNOWN_MEMORY, nodes, is_cluster=True)


@dataclass(frozen=True)
class NodeSize:
    """The cores and GPUs of one node."""

    cores: int
    gpus: int

    @classmethod
    def of(cls, resources: dict[str, float]) -> "NodeSize":
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


def live_nodes() -> dict[str, NodeSize]:
    """Map the id of each node that is up to its size."""
    return {node["NodeID"]: NodeSize.of(node["Resources"]) for node in ray.nodes() if node["Alive"]}


def _possible_nodes(config: dict[str, Any]) -> Counter[NodeSize]:
    possible = Counter(live_nodes().values())
    if _has_own_machines(config):
        # The autoscaler brings back one that has died, and Ray forgets what that had.
        gone = len(_machines_seen()) - possible.total()
        largest = max(possible, key=lambda size: (size.gpus, size.cores))
        return possible + Counter({largest: gone})
    scalable: Counter[NodeSize] = Counter()
    for kind in config.get("available_node_types", {}).values():
        count = min(kind["max_workers"], config["max_workers"], _MOST_NODES)
        scalable[NodeSize.of(kind.get("resources", {}))] += count
    largest_first = sorted(scalable.elements(), key=lambda size: (-size.gpus, -size.cores))
    return possible | Counter(largest_first[: config.get("max_workers", 0)])


def _autoscaler_config(announce: Callable[[str], None]) -> dict[str, Any]:
    """Read KubeRay's config, or the one that `ray up` left. Without one, the cluster is fixed."""
    if (name := os.environ.get("RAY_CLUSTER_NAME")) and _NAMESPACE_FILE.exists():
        return _kuberay_config(name, announce)
    if not (file := Path.home() / "ray_bootstrap_config.yaml").exists():
        return {}
    config: dict[str, Any] = YAML(typ="safe").load(file)
    # What one's own machines have is known only once they have joined.
    while _has_own_machines(config) and time.time() < file.stat().st_mtime + _JOINING_SECONDS:
        if (joined := len(_machines_seen())) > config["max_workers"]:
            break
        announce(f"Waiting for the machines: {joined} of {config['max_workers'] + 1} have joined")
        time.sleep(1)
    return config


def _kuberay_config(name: str, announce: Callable[[str], None]) -> dict[str, Any]:
    try:
        return kuberay_autoscaler_config(name, _NAMESPACE_FILE.read_text(encoding="utf-8").strip())
    except OSError as error:
        # KubeRay lets the head read its RayCluster only if it has an autoscaler.
        answer = error.response if isinstance(error, requests.HTTPError) else None
        if answer is None or answer.status_code != requests.codes.forbidden:
            announce(f"Counting only the nodes that are up, as Kubernetes gave {explain(error)}")
        return {}


def _has_own_machines(config: dict[str, Any]) -> bool:
    return bool(config.get("provider", {}).get("type") == "local")


def _machines_seen() -> set[str]:
    return {node["NodeManagerAddress"] for node in ray.nodes()}
