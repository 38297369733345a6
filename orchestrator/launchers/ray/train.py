"""One model on several workers, with Ray Train."""

import os
import socket
import uuid
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero

from orchestrator.errors import WORKER_DIED, OrchestratorError, RunError, WorkerLostError, explain
from orchestrator.launchers.ray.compat_train import (
    ClusterTrainer,
    PrivateTrainer,
    is_dead_worker,
)
from orchestrator.launchers.ray.session import restore_user_home, scratch_folder
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Notice, Placement
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import stamp

if TYPE_CHECKING:
    from orchestrator.training.distributed import DistributedContext

Work = Callable[["DistributedContext"], None]
_MOST_LOSSES_WITHOUT_A_SAVE = 6


class _PeerGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see the other workers' GPUs.


class _OwnRendezvous(BackendConfig):
    """Leaves the process group to the workers.

    `TorchConfig` meets through a TCP store, which listens on every interface and queries DNS.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _PeerGpus


def run_data_parallel(folder: RunFolder) -> None:
    """Only a lost worker is tried again. Train's own retries would also repeat a user's mistake."""
    placement, losses = folder.manifest().placement, []
    while True:
        try:
            return run_workers(partial(_fit, folder), placement)
        except WorkerLostError as error:
            losses.append(saved := stamp(folder.checkpoint_file))
            if (times := losses.count(saved)) == _MOST_LOSSES_WITHOUT_A_SAVE:
                raise RunError(f"{times} times in a row, {error}") from error
            _record_restart(folder, len(folder.history().epochs) + 1)


def run_workers(work: Work, placement: Placement) -> None:
    """Calls `work` in every worker of a new Ray Train run."""
    on_gpus, least = placement.device == "cuda", placement.least_workers
    trainer = (ClusterTrainer if placement.is_cluster else PrivateTrainer)(
        _join,
        train_loop_config={"work": work, "placement": placement},
        backend_config=_OwnRendezvous(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=(least, placement.team) if least else placement.team,  # type: ignore[arg-type]
            use_gpu=on_gpus,
            resources_per_worker={"GPU": 1} if on_gpus else {"CPU": placement.threads},
        ),
        run_config=ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=str(scratch_folder())),
    )
    try:
        trainer.fit()
    except ray.train.WorkerGroupError as error:
        raise _first_cause(list(error.worker_failures.values())) from error
    except (ray.train.TrainingFailedError, ray.exceptions.RayActorError) as error:
        # A worker died while the team was forming, or the controller did.
        raise WorkerLostError(f"{WORKER_DIED} ({explain(error)})") from error


def _record_restart(folder: RunFolder, epoch: int) -> None:
    manifest = folder.manifest()
    *earlier, last = manifest.attempts
    attempts = [*earlier, last.model_copy(update={"restarts": last.restarts + 1})]
    write_record(folder.manifest_file, manifest.model_copy(update={"attempts": attempts}))
    text = f"A worker was lost in epoch {epoch}; going on from the last checkpoint"
    write_record(folder.notice_file, Notice(text=text))


def _first_cause(failures: list[Exception]) -> Exception:
    """When one worker fails, the others only see their connection break."""
    causes = [each for each in failures if not _is_lost_peer(each)]
    causes.sort(key=lambda each: not isinstance(each, OrchestratorError))
    return causes[0] if causes else WorkerLostError(f"{WORKER_DIED} ({explain(failures[0])})")


def _is_lost_peer(error: Exception) -> bool:
    from_collective = "gloo" in str(error).lower() or type(error).__name__.startswith("Dist")
    return from_collective or is_dead_worker(error) or isinstance(error, ray.exceptions.RayError)


def _join(config: dict[str, Any]) -> None:
    restore_user_home()
    # Imported here, so that Ray's driver and controller never load PyTorch.
    import torch
    import torch.distributed as dist

    from orchestrator.training.distributed import DistributedContext

    context, placement = ray.train.get_context(), config["placement"]
    torch.set_num_threads(placement.threads)
    device = torch.device("cpu")
    if placement.device == "cuda":
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    team = DistributedContext(device, context.get_world_rank(), context.get_world_size())
    if team.size > 1:
        store = _meet_over_tcp(team) if placement.is_cluster else _meet_in_a_file(team)
        backend = "nccl" if placement.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=team.rank, world_size=team.size)
    config["work"](team)


def _meet_in_a_file(team: "DistributedContext") -> Any:
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    return FileStore(broadcast_from_rank_zero(str(scratch_folder() / uuid.uuid4().hex)), team.size)


def _meet_over_tcp(team: "DistributedContext") -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address = ray.util.get_node_ip_address()
    # Gloo would go by the host's name, which often resolves to loopback.
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if team.is_main_process:
        store = TCPStore(address, 0, team.size, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((address, store.port))
        return store
    leader, port = broadcast_from_rank_zero((address, 0))
    return TCPStore(leader, port, team.size)


def _fit(folder: RunFolder, team: "DistributedContext") -> None:
    from orchestrator.launchers.worker import fit

    fit(folder, team)
