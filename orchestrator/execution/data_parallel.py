"""One model on several workers, with Ray Train."""

from pathlib import Path

import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestrator.errors import OrchestratorError, RunError, explain
from orchestrator.execution.session import restore_user_home
from orchestrator.runs.folder import RunFolder


class _PeerGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see the other workers' GPUs.


class _FileRendezvous(BackendConfig):
    """Leaves the process group to the workers.

    `TorchConfig` meets through a TCP store, which listens on every interface and queries DNS.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _PeerGpus


def run_data_parallel(folder: RunFolder, scratch: Path) -> None:
    placement = folder.manifest().attempts[-1].placement
    trainer = DataParallelTrainer(
        _work,
        train_loop_config={"run": folder.path, "rendezvous": scratch / "rendezvous"},
        backend_config=_FileRendezvous(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers, use_gpu=placement.device == "cuda"
        ),
        run_config=ray.train.RunConfig(name="train", storage_path=str(scratch)),
    )
    try:
        trainer.fit()
    except ray.train.WorkerGroupError as error:
        # When one worker fails, the others only see their connection break.
        failures = error.worker_failures.values()
        cause = max(failures, key=lambda failure: isinstance(failure, OrchestratorError))
        raise RunError(explain(cause)) from error


def _work(config: dict[str, Path]) -> None:
    restore_user_home()
    # Imported here, so that Ray's driver and controller never load PyTorch.
    import torch
    import torch.distributed as dist

    from orchestrator.training.fit import fit
    from orchestrator.training.team import Team

    folder, context = RunFolder.open(config["run"]), ray.train.get_context()
    placement = folder.manifest().attempts[-1].placement
    torch.set_num_threads(placement.threads)
    device = torch.device("cpu")
    if placement.device == "cuda":
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    team = Team(device, context.get_world_rank(), context.get_world_size())
    backend = "nccl" if placement.device == "cuda" else "gloo"
    rendezvous = config["rendezvous"].as_uri()
    dist.init_process_group(backend, rendezvous, rank=team.rank, world_size=team.size)
    fit(folder, team)
