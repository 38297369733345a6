"""Decides which runs of a sweep train side by side, and which get the whole machine in turn.

The choice rests on counted operations where it can, so that a sweep repeats exactly.
"""

import heapq
import math
from collections.abc import Sequence

from orchestrator.runs.records.run import Placement
from orchestrator.spec.root import Spec

RAY_START_SECONDS = 6
# A run on one of n parts of the cores takes less than n times as long, as threads scale poorly.
_COST_OF_A_PART = 0.75


def can_share_hardware(spec: Spec) -> bool:
    """Tell whether a run needs only one worker. Others use Ray themselves, or time the hardware."""
    return not spec.has_trials and spec.resources.workers in ("auto", 1)


def gains_from_sharing(spec: Spec, pool: Placement) -> bool:
    """Tell whether such a run may end sooner beside others than after them."""
    if not _divides_cores(pool):
        return True
    # A run with a time limit would only learn less. Frozen features are computed once, and cached.
    return not spec.train.time and spec.model.trainable_blocks != 0


def count_side_by_side(seconds: Sequence[float], pool: Placement) -> int:
    """Return how many of the runs should share the pool, given their times from long to short.

    Those are the shortest runs. A much longer one would keep a part of the cores busy long after
    the other parts have ended, so it is better given all of them.
    """
    if pool.is_cluster:
        return len(seconds)  # Ray is up already, and nothing else could use several nodes.
    slowdown = max(1, _COST_OF_A_PART * pool.workers) if _divides_cores(pool) else 1

    def total(count: int) -> float:
        alone, shared = seconds[: len(seconds) - count], seconds[len(seconds) - count :]
        workers = [0.0] * pool.workers
        for each in shared:
            heapq.heapreplace(workers, workers[0] + each * slowdown)
        return sum(alone) + max(workers) + RAY_START_SECONDS * bool(shared)

    return min(range(len(seconds) + 1), key=total)


def time_for_each(limit: float, alone: int, shared: int, pool: Placement | None) -> float:
    """Divide a time limit among runs, so that they all get the same time and end within it."""
    if not (shared and pool):
        return limit / alone
    return (limit - RAY_START_SECONDS) / (alone + math.ceil(shared / pool.workers))


def _divides_cores(pool: Placement) -> bool:
    return pool.device == "cpu" and not pool.is_cluster
