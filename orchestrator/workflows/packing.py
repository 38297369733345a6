"""Decides which runs of a sweep train side by side, and which get the whole machine in turn.

Where possible, times are estimated from operation counts and not measured, so that the same sweep
is always scheduled in the same way.
"""

import heapq
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.data.images import DecodedData
from orchestrator.errors import SpecError
from orchestrator.runs.records.run import Placement, RunPlan
from orchestrator.runs.records.sweep import SweepMember
from orchestrator.spec.loading import SpecOrigin
from orchestrator.spec.root import Spec
from orchestrator.workflows.estimate import working_seconds

_RAY_START_SECONDS, _LEAST_SECONDS = 6, 2
# A run on 1/n of the cores takes less than n times as long, as threads scale poorly.
_COST_OF_A_PART = 0.75


@dataclass(frozen=True)
class CheckedSpec:
    """A spec that has been checked against its data and the hardware."""

    spec: Spec
    origin: SpecOrigin
    decoded: DecodedData
    plan: RunPlan
    placement: Placement
    """If its runs can share the hardware, this is the pool of workers that suits them."""
    published: str | None


@dataclass(frozen=True)
class Schedule:
    """The runs that train side by side on the `pool`, and those that follow them one by one."""

    shared: list[SweepMember]
    alone: list[SweepMember]
    pool: Placement | None


def schedule_runs(members: list[SweepMember], checked: Mapping[str, CheckedSpec]) -> Schedule:
    """Choose the pool, and the runs that share it."""
    pools = {
        name: each.placement
        for name, each in checked.items()
        if each.placement.runner == "ray_tasks" and _gains_from_sharing(each.spec, each.placement)
    }
    # A pool has one kind of device, and only as many workers as its largest network allows.
    device = max((each.device for each in pools.values()), default=None)
    pools = {name: each for name, each in pools.items() if each.device == device}
    pool = min(pools.values(), key=lambda each: each.workers, default=None)
    if pool is None or pool.workers == 1:
        return Schedule([], members, None)
    seconds = {name: working_seconds(checked[name].spec, checked[name].plan) for name in pools}
    longest_first = sorted((m for m in members if m.spec in pools), key=lambda m: -seconds[m.spec])
    sharing = count_side_by_side([seconds[each.spec] for each in longest_first], pool)
    shared = longest_first[len(longest_first) - sharing :]
    return Schedule(shared, [each for each in members if each not in shared], pool)


def with_time_divided(
    members: list[SweepMember],
    checked: Mapping[str, CheckedSpec],
    schedule: Schedule,
    started: float,
) -> list[SweepMember]:
    """Give each run its part of the time limit.

    A spec's `train.time` is divided among that spec's runs, and `--time` among all the runs.
    """

    def limit_of(member: SweepMember) -> str | None:
        is_common = "train.time" in checked[member.spec].origin.overridden
        return None if is_common else member.spec

    alone, shared = (Counter(map(limit_of, each)) for each in (schedule.alone, schedule.shared))
    spent = time.time() - started

    def divided(member: SweepMember) -> SweepMember:
        own, key = checked[member.spec], limit_of(member)
        if not (limit := own.spec.train.time) or (runs := alone[key] + shared[key]) == 1:
            return member
        left = limit - spent * (not own.placement.is_cluster)
        seconds = _time_for_each(left, alone[key], shared[key], schedule.pool)
        if seconds < _LEAST_SECONDS:
            with own.origin.locating():
                raise SpecError("train.time", f"is for all {runs} runs, and is too short")
        overrides = {**member.overrides, "train.time": round(seconds, 1)}
        return member.model_copy(update={"overrides": overrides})

    return list(map(divided, members))


def can_share_hardware(spec: Spec) -> bool:
    """Tell whether a run needs only one worker, unlike a search or a run on several workers."""
    return not spec.has_trials and spec.resources.workers in ("auto", 1)


def _gains_from_sharing(spec: Spec, pool: Placement) -> bool:
    """Tell whether such a run may end sooner beside others than after them."""
    if not _divides_cores(pool):
        return True
    # On fewer cores, a run with a time limit would learn less. Runs with a frozen backbone go in
    # turn, so that the later ones can use the features that the first has cached.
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
        return sum(alone) + max(workers) + _RAY_START_SECONDS * bool(shared)

    return min(range(len(seconds) + 1), key=total)


def _time_for_each(limit: float, alone: int, shared: int, pool: Placement | None) -> float:
    """Divide a time limit among runs, so that they all get the same time and end within it."""
    if not (shared and pool):
        return limit / alone
    return (limit - _RAY_START_SECONDS) / (alone + math.ceil(shared / pool.workers))


def _divides_cores(pool: Placement) -> bool:
    return pool.device == "cpu" and not pool.is_cluster
