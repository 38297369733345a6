"""Chooses the number of workers and the precision that suit a spec on some hardware."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from psutil import virtual_memory

from orchestrator.errors import SpecError
from orchestrator.models.plan import ModelPlan
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Placement
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import Precision, WorkerRange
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
_MOST_CANDIDATES = 5
_SECONDS_THAT_REPAY_RAY = 120


@dataclass(frozen=True)
class Machine:
    """The hardware that a run may use: this machine, or so many equal nodes of a cluster."""

    device: Literal["cpu", "cuda"]
    hardware: str
    precision: Precision
    cores: int
    gpus: int
    memory: int
    """The bytes of the machine, or of one GPU."""
    nodes: int = 1
    """The count includes those that an autoscaler can add."""
    is_cluster: bool = False


def local_machine(wanted: Literal["auto", "cpu", "gpu"]) -> Machine:
    """Describe this machine, with its GPUs unless the CPU is wanted."""
    import torch  # It is imported late, because `check` must start without it.

    from orchestrator.devices.hardware import get_device

    cores = torch.get_num_threads()
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "gpu" and not gpus:
        raise SpecError(
            "resources.device", f"asks for a GPU; this machine has {cores} cores, no GPU"
        )
    kind: Literal["cpu", "cuda"] = "cuda" if gpus else "cpu"
    device = get_device(torch.device(kind))
    memory = torch.cuda.get_device_properties(0).total_memory if gpus else virtual_memory().total
    return Machine(kind, device.name(), device.fastest_precision(), cores, gpus, memory)


def choose_placement(spec: Spec, data: DataSummary, machine: Machine) -> Placement:
    """Lay out the workers of a run or a search, or refuse a spec that the hardware cannot run."""
    if spec.model.auto:
        return _placement_for_auto(spec, machine)
    model_plan = plan_trainable_model(spec, data)
    fastest = _fastest_world_size(spec, model_plan, machine)
    # A search makes better use of more GPUs by running more trials.
    automatic = fastest if machine.gpus and not spec.has_trials else 1
    least, world_size = _world_size_range(spec, machine, automatic)
    plan_trainable_model(spec, data, world_size, machine.device)
    images = images_per_pass(spec.train, data.count("train"), least)
    sharing = 1 if machine.gpus else math.ceil(world_size / machine.nodes)
    require_fit(model_plan, images, machine.memory // sharing)

    layout: dict[str, Any] = {"runner": "ray_train", "workers": world_size}
    models = 1
    if spec.has_trials:
        fitting = int(machine.memory // (_PROCESS_BYTES + 2 * least_bytes(model_plan, images)))
        per_node = machine.gpus or max(1, min(machine.cores, fitting))
        models = min(planned_trials(spec), max(1, machine.nodes * per_node // world_size))
        layout = {"runner": "ray_tune", "workers": models, "trial_workers": world_size}
    elif machine.is_cluster:
        layout["least_workers"] = least if least < world_size else None
    elif world_size == 1:
        layout["runner"] = "process"
    return Placement(
        **layout,
        **_hardware(spec, machine, models * world_size),
        advice=_advice(spec, model_plan, machine, world_size, fastest),
    )


def _placement_for_auto(spec: Spec, machine: Machine) -> Placement:
    """Each trial gets a whole GPU or machine, as the candidates are sized for one."""
    world_size = _world_size_range(spec, machine, automatic=1)[1]
    models = min(max(machine.nodes * (machine.gpus or 1) // world_size, 1), _MOST_CANDIDATES)
    if not machine.is_cluster and (spec.train.time or math.inf) < _SECONDS_THAT_REPAY_RAY:
        models = 1
    is_alone = models == world_size == 1 and not machine.is_cluster
    return Placement(
        runner="process" if is_alone else "ray_tune",
        workers=models,
        trial_workers=world_size,
        **_hardware(spec, machine, models * world_size),
    )


def _hardware(spec: Spec, machine: Machine, workers: int) -> dict[str, Any]:
    nodes = _nodes_for(workers, machine)
    return {
        "device": machine.device,
        "hardware": machine.hardware,
        "precision": _precision(spec, machine),
        "threads": max(1, machine.cores // math.ceil(workers / nodes)),
        "memory": machine.memory,
        "nodes": nodes,
        "is_cluster": machine.is_cluster,
    }


def _nodes_for(workers: int, machine: Machine) -> int:
    """GPU workers fill one node after another; CPU workers spread out, to get more cores."""
    return math.ceil(workers / machine.gpus) if machine.gpus else min(workers, machine.nodes)


def _fastest_world_size(spec: Spec, model_plan: ModelPlan, machine: Machine) -> int:
    most = machine.nodes * (machine.gpus or 1)
    most = min(most, max(1, spec.train.batch_size // (4 * spec.train.accumulate)))
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))})
    seconds = {size: step_seconds(spec, model_plan, machine, size) for size in sizes}
    return next(size for size in sizes if seconds[size] <= _WORTHWHILE * min(seconds.values()))


def _world_size_range(spec: Spec, machine: Machine, automatic: int) -> tuple[int, int]:
    """Return the fewest and the most workers for one model."""
    asked = spec.resources.workers
    if asked == "auto":
        return math.ceil(automatic / 2) if machine.is_cluster else automatic, automatic
    least, most = (asked.min, asked.max) if isinstance(asked, WorkerRange) else (asked, asked)
    available = machine.nodes * (machine.gpus or machine.cores)
    where = "the cluster can have" if machine.is_cluster else "this machine has"
    if machine.gpus and least > available:
        raise SpecError(
            "resources.workers",
            f"asks for {least} GPUs, but {where} {available}; "
            f"resources.device: cpu puts the workers on its cores",
        )
    if least > available * (1 if machine.is_cluster else _MOST_WORKERS_PER_CORE):
        raise SpecError(
            "resources.workers", f"asks for {least} workers, but {where} {available} cores"
        )
    return least, max(least, min(most, available))


def _advice(
    spec: Spec, model_plan: ModelPlan, machine: Machine, workers: int, fastest: int
) -> str | None:
    asked, best = (step_seconds(spec, model_plan, machine, size) for size in (workers, fastest))
    if workers <= fastest or asked < 1.1 * best:
        return None
    return (
        f"By estimate, a step takes {asked / best:.1f} times as long on {workers} workers as on "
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
class _Costs:
    flops: float
    """The operations that one GPU or one core does in a second."""
    seconds_per_operation: float
    graphed_seconds_per_operation: float
    seconds_per_hop: float
    bytes_inside_node: float
    bytes_between_nodes: float


_COSTS = {
    "cuda": _Costs(60e12, 60e-6, 12e-6, 50e-6, 15e9, 3e9),
    "cpu": _Costs(150e9, 50e-6, 50e-6, 1e-3, 2e9, 0.5e9),
}


def step_seconds(spec: Spec, model_plan: ModelPlan, machine: Machine, workers: int) -> float:
    """Estimate the time of one training step. docs/clusters.md gives the formula."""
    train, device, costs = spec.train, machine.device, _COSTS[machine.device]
    nodes = _nodes_for(workers, machine)
    units = workers if machine.gpus else nodes * machine.cores
    flops = _FLOPS_PER_MULTIPLY_ADD * model_plan.multiply_adds * train.batch_size
    work = flops / costs.flops / units
    each = costs.seconds_per_operation if workers > 1 else costs.graphed_seconds_per_operation
    launches = each * model_plan.operations * train.accumulate
    # A GPU works while its host launches.
    own = max(work, launches) if device == "cuda" else work + launches
    bandwidth = costs.bytes_between_nodes if nodes > 1 else costs.bytes_inside_node
    ring = 2 * (workers - 1) / workers * _BYTES_PER_GRADIENT * model_plan.parameters / bandwidth
    exchanges = 1 + (2 * len(model_plan.norms) * train.accumulate if device == "cuda" else 0)
    waits = exchanges * costs.seconds_per_hop * math.log2(workers)
    return own + max(ring - _HIDDEN_BY_BACKWARD * own, 0) + waits
