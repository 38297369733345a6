"""Chooses the number of workers and the precision that suit a spec on some hardware."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from orchestrator.errors import SpecError
from orchestrator.limits import usable_memory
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
    gpu_problem: str | None = None
    """Why the machine's GPUs cannot be used, with the fix."""


WorldSizeChooser = Callable[[Spec, DataSummary, Machine], int]
"""Finds how many GPUs train one model soonest, as `world_size.time_world_size` does."""


def local_machine(wanted: Literal["auto", "cpu", "gpu"]) -> Machine:
    """Describe this machine, with its GPUs unless the CPU is wanted."""
    import torch  # It is imported late, because `check` must start without it.

    from orchestrator.devices.hardware import Gpus, find_gpus, get_device
    from orchestrator.devices.threads import usable_threads

    cores = usable_threads()
    gpus, problem = Gpus(0) if wanted == "cpu" else find_gpus()
    if wanted == "gpu" and not gpus:
        why = f", but {problem}" if problem else f"; this machine has {cores} cores, no GPU"
        raise SpecError("resources.device", f"asks for a GPU{why}")
    kind: Literal["cpu", "cuda"] = "cuda" if gpus else "cpu"
    device = get_device(torch.device(kind))
    memory = usable_memory()
    if gpus:
        memory = min(torch.cuda.get_device_properties(each).total_memory for each in range(gpus))
    precision = device.fastest_precision()
    return Machine(kind, device.name(), precision, cores, gpus, memory, gpu_problem=problem)


def choose_placement(
    spec: Spec,
    data: DataSummary,
    machine: Machine,
    choose_world_size: WorldSizeChooser = lambda *_: 1,
) -> Placement:
    """Lay out the workers of a run or a search, or refuse a spec that the hardware cannot run."""
    if spec.model.auto:
        return _placement_for_auto(spec, machine)
    model_plan = plan_trainable_model(spec, data)
    automatic = 1
    # A search makes better use of more GPUs by running more trials.
    if (
        spec.resources.workers == "auto"
        and machine.nodes * machine.gpus > 1
        and not spec.has_trials
    ):
        require_fit(model_plan, 1, machine.memory)  # Timing would build it.
        automatic = choose_world_size(
            spec, data, replace(machine, precision=_precision(spec, machine))
        )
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
    return Placement(**layout, **_hardware(spec, machine, models * world_size))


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
        "advice": machine.gpu_problem and f"This runs on the CPU, because {machine.gpu_problem}.",
    }


def _nodes_for(workers: int, machine: Machine) -> int:
    """GPU workers fill one node after another; CPU workers spread out, to get more cores."""
    return math.ceil(workers / machine.gpus) if machine.gpus else min(workers, machine.nodes)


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


def _precision(spec: Spec, machine: Machine) -> Precision:
    asked = spec.train.precision
    if asked == "auto":
        return machine.precision
    if asked not in ("fp32", machine.precision) and not (asked == "fp16" and machine.gpus):
        raise SpecError("train.precision", f"{machine.hardware} has no fast {asked}; use auto")
    return asked
