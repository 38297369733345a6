"""One model on several workers, with Ray Train."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import ray.train
from ray.train.backend import Backend, BackendConfig

from orchestrator.errors import WORKER_DIED, OrchestratorError, WorkerLostError
from orchestrator.execution.ray_internals import data_parallel_trainer, is_dead_worker
from orchestrator.execution.session import restore_user_home, scratch_folder
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Placement

if TYPE_CHECKING:
    from orchestrator.training.team import Team

Work = Callable[["Team"], None]


class _PeerGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see the other workers' GPUs.


class _FileRendezvous(BackendConfig):
    """Leaves the process group to the workers.

    `TorchConfig` meets through a TCP store, which listens on every interface and queries DNS.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _PeerGpus


def run_data_parallel(folder: RunFolder) -> None:
    placement = folder.manifest().attempts[-1].placement
    run_team(partial(_fit, folder), placement, placement.workers)


def run_team(work: Work, placement: Placement, workers: int) -> None:
    """Calls `work` in every worker of a new Ray Train run."""
    name, scratch = f"train-{uuid.uuid4().hex}", scratch_folder()
    trainer = data_parallel_trainer()(
        _join,
        train_loop_config={"work": work, "placement": placement, "meet": scratch / f"{name}.meet"},
        backend_config=_FileRendezvous(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=placement.device == "cuda"
        ),
        run_config=ray.train.RunConfig(name=name, storage_path=str(scratch)),
    )
    try:
        trainer.fit()
    except ray.train.WorkerGroupError as error:
        raise _first_cause(list(error.worker_failures.values())) from error


def _first_cause(failures: list[Exception]) -> Exception:
    """When one worker fails, the others only see their connection break."""
    for failure in failures:
        if isinstance(failure, OrchestratorError):
            return failure
    broken = [each for each in failures if _is_lost_peer(each)]
    return next((each for each in failures if each not in broken), WorkerLostError(WORKER_DIED))


def _is_lost_peer(error: Exception) -> bool:
    from_collective = "gloo" in str(error).lower() or type(error).__name__.startswith("Dist")
    return from_collective or is_dead_worker(error)


def _join(config: dict[str, Any]) -> None:
    restore_user_home()
    # Imported here, so that Ray's driver and controller never load PyTorch.
    import torch
    import torch.distributed as dist

    from orchestrator.training.team import Team

    context, placement = ray.train.get_context(), config["placement"]
    torch.set_num_threads(placement.threads)
    device = torch.device("cpu")
    if placement.device == "cuda":
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    team = Team(device, context.get_world_rank(), context.get_world_size())
    backend = "nccl" if placement.device == "cuda" else "gloo"
    dist.init_process_group(backend, config["meet"].as_uri(), rank=team.rank, world_size=team.size)
    config["work"](team)


def _fit(folder: RunFolder, team: "Team") -> None:
    from orchestrator.training.fit import fit

    fit(folder, team)
