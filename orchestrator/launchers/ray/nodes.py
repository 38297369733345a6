"""Counts the nodes that a Ray cluster has, and those that its autoscaler can add."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ray
from ruamel.yaml import YAML

from orchestrator.errors import SpecError
from orchestrator.launchers.placement import Machine

_UNKNOWN_MEMORY = 10**15
_JOINING_SECONDS = 900


@dataclass(frozen=True)
class NodeSize:
    """The cores and GPUs of one node."""

    cores: int
    gpus: int

    @classmethod
    def of(cls, resources: dict[str, float]) -> "NodeSize":
        """Reads a node's size from its Ray resources."""
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


def join_cluster() -> Path:
    """Connects to the Ray that runs on this node, and returns the node's log folder."""
    context: Any = ray.init(address="auto", log_to_driver=False)
    return Path(context.address_info["session_dir"]) / "logs"


def live_nodes() -> dict[str, NodeSize]:
    """Returns the size of each node that is up, by its id."""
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
        scalable[NodeSize.of(kind["resources"])] += min(kind["max_workers"], config["max_workers"])
    largest_first = sorted(scalable.elements(), key=lambda size: (-size.gpus, -size.cores))
    return possible | Counter(largest_first[: config.get("max_workers", 0)])


def _autoscaler_config(announce: Callable[[str], None]) -> dict[str, Any]:
    """Reads the config that `ray up` left on the head. Without one, the cluster counts as fixed."""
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


def _has_own_machines(config: dict[str, Any]) -> bool:
    return bool(config.get("provider", {}).get("type") == "local")


def _machines_seen() -> set[str]:
    return {node["NodeManagerAddress"] for node in ray.nodes()}


def cluster_machine(
    wanted: Literal["auto", "cpu", "gpu"], announce: Callable[[str], None]
) -> Machine:
    """Describes the cluster as equal nodes, leaving open what only a live node can tell."""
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
