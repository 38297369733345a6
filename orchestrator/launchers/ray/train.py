"""Trains one model on several workers, with Ray Train.

PyTorch is imported only inside the workers' functions, so Ray's driver and controller start sooner.
"""

import os
import socket
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import barrier, broadcast_from_rank_zero

from orchestrator.errors import WORKER_DIED, RunError, WorkerLostError, explain
from orchestrator.launchers.ray.compat_train import ClusterRayTrainer, LocalRayTrainer
from orchestrator.launchers.ray.failures import first_cause
from orchestrator.launchers.ray.head_storage import reachable
from orchestrator.launchers.ray.runtime import (
    USER_HOME_VARIABLE,
    restore_user_home,
    scratch_folder,
    user_callbacks,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Notice, Placement
from orchestrator.runs.records.training import Epoch
from orchestrator.search.executor import RetryPolicy
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import stamp

if TYPE_CHECKING:
    from orchestrator.training.distributed import DistributedContext

Work = Callable[["DistributedContext"], None]
_MOST_LOST_WORKERS = 6
# Ray notices a dead worker within seconds, so this only has to end a collective that hangs.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# `ray.train.report` is a barrier, and Train's controller takes only one report each time it polls.
# A report takes about 5 ms, and agreeing to skip one about 1.4 ms.
_SECONDS_BETWEEN_REPORTS = 1


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True  # NCCL must see the other workers' GPUs.


class _NoProcessGroupConfig(BackendConfig):
    """Leaves the process group to the workers.

    `TorchConfig` meets through a TCP store, which listens on every interface and queries DNS.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend


def run_data_parallel(folder: RunFolder) -> None:
    """Train a run to its end, and restart it from its checkpoint when a worker is lost."""
    placement, retries = folder.manifest().placement, RetryPolicy(_MOST_LOST_WORKERS)
    while True:
        try:
            return run_workers(partial(_fit, folder), placement)
        except WorkerLostError as error:
            if not retries.allows_retry(stamp(folder.checkpoint_file)):
                raise RunError(f"{_MOST_LOST_WORKERS} times in a row, {error}") from error
            _record_restart(folder, len(folder.history().epochs) + 1)


def run_workers(work: Work, placement: Placement) -> None:
    """Call `work` in every worker of a new Ray Train run."""
    on_gpus, least = placement.device == "cuda", placement.least_workers
    # The private Ray of a Slurm job spans nodes, but has no autoscaler or dashboard either.
    has_dashboard = placement.is_cluster and USER_HOME_VARIABLE not in os.environ
    trainer = (ClusterRayTrainer if has_dashboard else LocalRayTrainer)(
        _worker_main,
        train_loop_config={"work": work, "placement": placement},
        backend_config=_NoProcessGroupConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=(least, placement.world_size) if least else placement.world_size,  # type: ignore[arg-type]
            use_gpu=on_gpus,
            resources_per_worker={"GPU": 1} if on_gpus else {"CPU": placement.threads},
        ),
        run_config=ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=str(scratch_folder())),
    )
    try:
        trainer.fit()
    except ray.train.WorkerGroupError as error:
        raise first_cause(list(error.worker_failures.values())) from error
    except (ray.train.TrainingFailedError, ray.exceptions.RayActorError) as error:
        # A worker died while the group was starting, or the controller did.
        cause = getattr(error, "controller_failure", error)
        raise WorkerLostError(f"{WORKER_DIED} ({explain(cause)})") from error


def _record_restart(folder: RunFolder, epoch: int) -> None:
    manifest = folder.manifest()
    *earlier, last = manifest.attempts
    attempts = [*earlier, last.model_copy(update={"restarts": last.restarts + 1})]
    write_record(folder.manifest_file, manifest.model_copy(update={"attempts": attempts}))
    text = f"A worker was lost in epoch {epoch}; going on from the last checkpoint"
    write_record(folder.notice_file, Notice(text=text))


def _worker_main(config: dict[str, Any]) -> None:
    restore_user_home()
    import torch

    from orchestrator.training.distributed import DistributedContext

    worker, placement = ray.train.get_context(), config["placement"]
    torch.set_num_threads(placement.threads)
    device = torch.device("cpu")
    if placement.device == "cuda":
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    # Unlike PyTorch's barrier, Ray Train's has no timeout.
    context = DistributedContext(device, worker.get_world_rank(), worker.get_world_size(), barrier)
    if context.size > 1:
        store = _tcp_store(context) if placement.is_cluster else _file_store(context)
        _init_process_group(context, store)
    config["work"](context)


def _init_process_group(context: "DistributedContext", store: Any) -> None:
    import torch.distributed as dist

    on_gpu = context.device.type == "cuda"
    store.set_timeout(_COLLECTIVE_TIMEOUT)  # PyTorch does this only for a store that it makes.
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=context.rank,
        world_size=context.size,
        timeout=_COLLECTIVE_TIMEOUT,
        # With it, NCCL connects now, so a faulty set-up fails before any data is fetched.
        device_id=context.device if on_gpu else None,
    )


def _file_store(context: "DistributedContext") -> Any:
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    path = broadcast_from_rank_zero(str(scratch_folder() / uuid.uuid4().hex))
    return FileStore(path, context.size)


def _tcp_store(context: "DistributedContext") -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address = ray.util.get_node_ip_address()
    # Gloo would go by the host's name, which often resolves to loopback.
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if context.is_main_process:
        store = TCPStore(address, 0, context.size, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((address, store.port))
        return store
    host, port = broadcast_from_rank_zero((address, 0))
    return TCPStore(host, port, context.size)


def _fit(folder: RunFolder, context: "DistributedContext") -> None:
    from orchestrator.launchers.worker import fit

    reporter = _MetricsReporter(context)
    fit(reachable(folder), context, reporter.on_epoch, user_callbacks())
    reporter.flush()


class _MetricsReporter:
    """Reports epochs to Ray Train. Of very short epochs, it skips some but never the last."""

    def __init__(self, context: "DistributedContext") -> None:
        self.context, self.reported_at = context, float("-inf")
        self.unreported: Epoch | None = None

    def on_epoch(self, epoch: Epoch) -> None:
        import torch

        self.unreported = epoch
        is_due = time.monotonic() >= self.reported_at + _SECONDS_BETWEEN_REPORTS
        # Every worker must report the same epochs, so they all do if any finds that it is time.
        if self.context.all_reduce(torch.tensor([int(is_due)], device=self.context.device)).item():
            self.flush()

    def flush(self) -> None:
        if self.unreported:
            ray.train.report(self.unreported.model_dump())
            self.unreported, self.reported_at = None, time.monotonic()
