"""Chooses the number of workers and the precision that suit a spec on some hardware."""

import math
from dataclasses import dataclass

from orchestrator.errors import SpecError
from orchestrator.launchers.machine import Machine
from orchestrator.models.plan import ModelPlan
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Placement
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import Precision, TrainSpec, WorkerRange
from orchestrator.training.plan import (
    images_per_pass,
    least_bytes,
    plan_trainable_model,
    require_fit,
)

_MOST_WORKERS_PER_CORE = 4
_PROCESS_BYTES = 1e9
# The estimate is rough, and workers cost money, so more of them must gain at least this.
_WORTHWHILE = 1.25
_FLOPS_PER_MULTIPLY_ADD = 6  # Forward, and backward to both inputs and weights.
_BYTES_PER_GRADIENT = 4
_HIDDEN_BY_BACKWARD = 0.5


def place(spec: Spec, data: DataSummary, machine: Machine) -> Placement:
    model_plan = plan_trainable_model(spec, data)
    fastest = _fastest_team(spec, model_plan, machine)
    least, team = _team_sizes(spec, machine, fastest)
    plan_trainable_model(spec, data, team, machine.device)
    images = images_per_pass(spec.train, data.count("train"), least)
    sharing = 1 if machine.gpus else math.ceil(team / machine.nodes)
    require_fit(model_plan, images, machine.memory // sharing)

    teams = 1
    if spec.has_trials:
        room = int(machine.memory // (_PROCESS_BYTES + 2 * least_bytes(model_plan, images)))
        per_node = machine.gpus or max(1, min(machine.cores, room))
        teams = min(planned_trials(spec), max(1, machine.nodes * per_node // team))
    nodes = _nodes_for(teams * team, machine)
    is_in_process = team == 1 and not machine.is_cluster
    return Placement(
        runner="ray_tune" if spec.has_trials else "process" if is_in_process else "ray_train",
        device=machine.device,
        hardware=machine.hardware,
        precision=_precision(spec, machine),
        workers=teams if spec.has_trials else team,
        trial_workers=team if spec.has_trials else 1,
        least_workers=least
        if least < team and machine.is_cluster and not spec.has_trials
        else None,
        threads=max(1, machine.cores // math.ceil(teams * team / nodes)),
        memory=machine.memory,
        nodes=nodes,
        is_cluster=machine.is_cluster,
        advice=_advice(spec, model_plan, machine, team, fastest),
    )


def _nodes_for(workers: int, machine: Machine) -> int:
    """GPU workers fill one node after another; CPU workers spread out, to get more cores."""
    return math.ceil(workers / machine.gpus) if machine.gpus else min(workers, machine.nodes)


def _seconds(spec: Spec, model_plan: ModelPlan, machine: Machine, workers: int) -> float:
    nodes = _nodes_for(workers, machine)
    units = workers if machine.gpus else nodes * machine.cores
    return step_seconds(model_plan, spec.train, machine.device, workers, units, nodes)


def _fastest_team(spec: Spec, model_plan: ModelPlan, machine: Machine) -> int:
    most = machine.nodes * (machine.gpus or 1)
    most = min(most, max(1, spec.train.batch_size // (4 * spec.train.accumulate)))
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))})
    seconds = {size: _seconds(spec, model_plan, machine, size) for size in sizes}
    return next(size for size in sizes if seconds[size] <= _WORTHWHILE * min(seconds.values()))


def _team_sizes(spec: Spec, machine: Machine, fastest: int) -> tuple[int, int]:
    """The fewest and the most workers for one model."""
    asked = spec.resources.workers
    if asked == "auto":
        team = fastest if machine.gpus and not spec.has_trials else 1
        return math.ceil(team / 2) if machine.is_cluster else team, team
    least, most = (asked.min, asked.max) if isinstance(asked, WorkerRange) else (asked, asked)
    there = machine.nodes * (machine.gpus or machine.cores)
    where = "the cluster can have" if machine.is_cluster else "this machine has"
    if machine.gpus and least > there:
        raise SpecError(
            "resources.workers",
            f"asks for {least} GPUs, but {where} {there}; "
            f"resources.device: cpu puts the workers on its cores",
        )
    if least > there * (1 if machine.is_cluster else _MOST_WORKERS_PER_CORE):
        raise SpecError("resources.workers", f"asks for {least} workers, but {where} {there} cores")
    return least, max(least, min(most, there))


def _advice(
    spec: Spec, model_plan: ModelPlan, machine: Machine, team: int, fastest: int
) -> str | None:
    asked, best = (_seconds(spec, model_plan, machine, size) for size in (team, fastest))
    if team <= fastest or asked < 1.1 * best:
        return None
    return (
        f"By estimate, a step takes {asked / best:.1f} times as long on {team} workers as on "
        f"{fastest}, as the batch is too little work to share. Lower resources.workers, or raise "
        f"train.batch_size."
    )


def _precision(spec: Spec, machine: Machine) -> Precision:
    asked = spec.train.precision
    if asked == "auto":
        return machine.precision
    if asked not in ("fp32", machine.precision) and not (asked == "fp16" and machine.gpus):
        raise SpecError("train.precision", f"{machine.hardware} has no fast {asked}; use auto")
    return asked


@dataclass(frozen=True)
class Costs:
    flops: float
    """A second, of one GPU or one core."""
    seconds_per_operation: float
    graphed_seconds_per_operation: float
    seconds_per_hop: float
    bytes_inside_node: float
    bytes_between_nodes: float


COSTS = {
    "cuda": Costs(60e12, 60e-6, 12e-6, 50e-6, 15e9, 3e9),
    "cpu": Costs(150e9, 50e-6, 50e-6, 1e-3, 2e9, 0.5e9),
}


def step_seconds(
    model_plan: ModelPlan, train: TrainSpec, device: str, workers: int, units: int, nodes: int
) -> float:
    """`units` are all the GPUs, or all the cores, of the workers."""
    costs = COSTS[device]
    work = (
        _FLOPS_PER_MULTIPLY_ADD * model_plan.multiply_adds * train.batch_size / costs.flops / units
    )
    each = costs.seconds_per_operation if workers > 1 else costs.graphed_seconds_per_operation
    launches = each * model_plan.operations * train.accumulate
    # A GPU works while its host launches.
    own = max(work, launches) if device == "cuda" else work + launches
    rate = costs.bytes_between_nodes if nodes > 1 else costs.bytes_inside_node
    ring = 2 * (workers - 1) / workers * _BYTES_PER_GRADIENT * model_plan.parameters / rate
    exchanges = 1 + (2 * len(model_plan.norms) * train.accumulate if device == "cuda" else 0)
    waits = exchanges * costs.seconds_per_hop * math.log2(workers)
    return own + max(ring - _HIDDEN_BY_BACKWARD * own, 0) + waits
