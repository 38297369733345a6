"""Chooses the device, the number of workers and the precision that suit a spec here."""

from dataclasses import dataclass
from typing import Literal

import psutil
import torch

from orchestrator.errors import SpecError
from orchestrator.execution.memory import images_per_pass, least_bytes, require_fit
from orchestrator.execution.outline import trainable_blueprint
from orchestrator.runs.records import DataSummary, Placement
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import Precision
from orchestrator.training.hardware import fastest_precision, hardware_name

# Several GPUs give up the CUDA graph and must exchange gradients. That pays, by estimate, only
# if each has this many multiply-adds in a forward pass.
_WORK_PER_GPU = 50e9
_MOST_WORKERS_PER_CORE = 4
_PROCESS_BYTES = 1e9


@dataclass(frozen=True)
class Machine:
    """The devices of one kind that a run may use."""

    device: Literal["cpu", "cuda"]
    hardware: str
    precision: Precision
    cores: int
    gpus: int
    memory: int
    """Of the machine, or of one GPU."""


def this_machine(wanted: Literal["auto", "cpu", "gpu"]) -> Machine:
    cores = torch.get_num_threads()
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "gpu" and not gpus:
        raise SpecError(
            "resources.device", f"asks for a GPU; this machine has {cores} cores, no GPU"
        )
    device = torch.device("cuda" if gpus else "cpu")
    return Machine(
        device="cuda" if gpus else "cpu",
        hardware=hardware_name(device),
        precision=fastest_precision(device),
        cores=cores,
        gpus=gpus,
        memory=torch.cuda.get_device_properties(0).total_memory
        if gpus
        else psutil.virtual_memory().total,
    )


def place(spec: Spec, data: DataSummary, machine: Machine) -> Placement:
    team = _team_size(spec, machine, trainable_blueprint(spec, data).multiply_adds)
    blueprint = trainable_blueprint(spec, data, team, machine.device)
    images = images_per_pass(spec.train, data.count("train"), team)
    require_fit(blueprint, images, machine.memory if machine.gpus else machine.memory // team)

    teams = 1
    if spec.has_trials:
        room = int(machine.memory // (_PROCESS_BYTES + 2 * least_bytes(blueprint, images)))
        teams = min(
            planned_trials(spec), max((machine.gpus or min(machine.cores, room)) // team, 1)
        )
    return Placement(
        runner="ray_tune" if spec.has_trials else "ray_train" if team > 1 else "process",
        device=machine.device,
        hardware=machine.hardware,
        precision=_precision(spec, machine),
        workers=teams if spec.has_trials else team,
        trial_workers=team if spec.has_trials else 1,
        threads=max(1, machine.cores // (teams * team)),
        memory=machine.memory,
    )


def _team_size(spec: Spec, machine: Machine, multiply_adds: int) -> int:
    asked = spec.resources.workers
    if asked == "auto":
        work = multiply_adds * spec.train.batch_size / spec.train.accumulate
        return 1 if spec.has_trials else max(1, min(machine.gpus, int(work // _WORK_PER_GPU)))
    if machine.gpus and asked > machine.gpus:
        problem = (
            f"asks for {asked} GPUs, but this machine has {machine.gpus}; "
            f"resources.device: cpu puts the workers on its cores"
        )
    elif not machine.gpus and asked > _MOST_WORKERS_PER_CORE * machine.cores:
        problem = f"{asked} workers are too many for {machine.cores} cores"
    else:
        return asked
    raise SpecError("resources.workers", problem)


def _precision(spec: Spec, machine: Machine) -> Precision:
    asked = spec.train.precision
    if asked == "auto":
        return machine.precision
    if asked not in ("fp32", machine.precision) and not (asked == "fp16" and machine.gpus):
        raise SpecError("train.precision", f"{machine.hardware} has no fast {asked}; use auto")
    return asked
