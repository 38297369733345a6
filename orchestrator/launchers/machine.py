"""The hardware that a run may use."""

from dataclasses import dataclass
from typing import Literal

import psutil

from orchestrator.errors import SpecError
from orchestrator.spec.train import Precision


@dataclass(frozen=True)
class Machine:
    """Devices of one kind: on this machine, or on each of a cluster's nodes."""

    device: Literal["cpu", "cuda"]
    hardware: str
    precision: Precision
    cores: int
    gpus: int
    memory: int
    """Of the machine, or of one GPU."""
    nodes: int = 1
    """With those that an autoscaler can add."""
    is_cluster: bool = False


def this_machine(wanted: Literal["auto", "cpu", "gpu"]) -> Machine:
    import torch

    from orchestrator.devices.hardware import fastest_precision, hardware_name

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
