"""Decodes shards of pictures, or reads their headers, in Ray tasks on a cluster's nodes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from orchestrator.data.shard_decoding import NodeTask
from orchestrator.errors import InputError, WriteError
from orchestrator.launchers.ray.tasks import marker_in, result_of, sees_storage
from orchestrator.storage.locations import Location

_MOST_LOSSES = 6
_LEFT_TO_THE_HEAD = "left to the head, as a node cannot see them"


def decode_on_nodes(
    tasks: Sequence[NodeTask],
    storage: Location,
    must_be_shared: bool,
    announce: Callable[[str], None],
) -> Iterator[Any]:
    """Yield each task's result, and announce at every tenth how much each node has done."""
    # Ray runs a task again if its worker or its node is lost.
    remote = ray.remote(num_cpus=1, max_retries=_MOST_LOSSES, scheduling_strategy="SPREAD")(_decode)
    total, by_node = sum(len(task.originals) for task in tasks), Counter[str]()
    work = f"{tasks[0].task.action} {total:,} pictures"
    announce(f"{work} on the nodes, as their cores come free")
    with marker_in(storage) as marker:
        calls = [remote.remote(task, marker, must_be_shared) for task in tasks]
        for task, call in zip(tasks, calls, strict=True):
            try:
                node, result = result_of(call)
            except ray.exceptions.RayError as error:
                pictures, cause = task.task.part.names, str(error).strip().partition("\n")[0]
                raise InputError(
                    f"no node could decode {pictures[0]} to {pictures[-1]}: {cause}"
                ) from None
            tenths = 10 * by_node.total() // total
            by_node[f"on {node}" if result else _LEFT_TO_THE_HEAD] += len(task.originals)
            if 10 * by_node.total() // total > tenths:
                shares = "; ".join(f"{count:,} {place}" for place, count in sorted(by_node.items()))
                announce(f"{work}: {shares}")
            yield result


def _decode(task: NodeTask, marker: Location, must_be_shared: bool) -> tuple[str, Any]:
    node = ray.util.get_node_ip_address()
    try:
        return node, task.run() if sees_storage(marker, must_be_shared) else None
    except (OSError, WriteError) as error:
        raise InputError(f"the node {node} cannot store decoded pictures: {error}") from None
