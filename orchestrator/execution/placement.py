"""Chooses the number of workers and the precision that suit a spec on some hardware."""

import math

from orchestrator.errors import SpecError
from orchestrator.execution.machine import Machine
from orchestrator.execution.memory import images_per_pass, least_bytes, require_fit
from orchestrator.execution.outline import trainable_blueprint
from orchestrator.execution.step_time import step_seconds
from orchestrator.models.blueprint import Blueprint
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Placement
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import Precision, WorkerRange

_MOST_WORKERS_PER_CORE = 4
_PROCESS_BYTES = 1e9
# The estimate is rough, and workers cost money, so more of them must gain at least this.
_WORTHWHILE = 1.25


def place(spec: Spec, data: DataSummary, machine: Machine) -> Placement:
    blueprint = trainable_blueprint(spec, data)
    fastest = _fastest_team(spec, blueprint, machine)
    least, team = _team_sizes(spec, machine, fastest)
    trainable_blueprint(spec, data, team, machine.device)
    images = images_per_pass(spec.train, data.count("train"), least)
    sharing = 1 if machine.gpus else math.ceil(team / machine.nodes)
    require_fit(blueprint, images, machine.memory // sharing)

    teams = 1
    if spec.has_trials:
        room = int(machine.memory // (_PROCESS_BYTES + 2 * least_bytes(blueprint, images)))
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
        advice=_advice(spec, blueprint, machine, team, fastest),
    )


def _nodes_for(workers: int, machine: Machine) -> int:
    """GPU workers fill one node after another; CPU workers spread out, to get more cores."""
    return math.ceil(workers / machine.gpus) if machine.gpus else min(workers, machine.nodes)


def _seconds(spec: Spec, blueprint: Blueprint, machine: Machine, workers: int) -> float:
    nodes = _nodes_for(workers, machine)
    units = workers if machine.gpus else nodes * machine.cores
    return step_seconds(blueprint, spec.train, machine.device, workers, units, nodes)


def _fastest_team(spec: Spec, blueprint: Blueprint, machine: Machine) -> int:
    most = machine.nodes * (machine.gpus or 1)
    most = min(most, max(1, spec.train.batch_size // (4 * spec.train.accumulate)))
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))})
    seconds = {size: _seconds(spec, blueprint, machine, size) for size in sizes}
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
    spec: Spec, blueprint: Blueprint, machine: Machine, team: int, fastest: int
) -> str | None:
    asked, best = (_seconds(spec, blueprint, machine, size) for size in (team, fastest))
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
