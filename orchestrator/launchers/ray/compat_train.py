"""Uses Ray Train's private APIs to leave out idle actors, which take a second each to start."""

from typing import Any

from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


class ClusterRayTrainer(DataParallelTrainer):
    """Works like `TorchTrainer`, without a process group, Ray Data, or PyTorch in the driver."""

    unused: tuple[type, ...] = (DatasetsCallback,)

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if not isinstance(each, self.unused)]


class LocalRayTrainer(ClusterRayTrainer):
    """The trainer for a private Ray, which has no autoscaler and ends with the run."""

    # The cleaner would also wait 12 s for a dashboard.
    unused = (DatasetsCallback, PlacementGroupCleanerCallback)

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        policy = _WithoutAutoscaler(parts["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**parts | {"scaling_policy": policy})


class _WithoutAutoscaler(FixedScalingPolicy):
    def after_controller_start(self, train_run_context: Any) -> None:
        """Do nothing, as there is no autoscaler to ask for nodes."""

    def _maybe_send_resource_request(self) -> None:
        """Do nothing, as there is no request to renew."""


def is_dead_worker(error: BaseException) -> bool:
    """Tell whether this is Ray Train's error for a worker that stopped answering."""
    return isinstance(error, WorkerHealthCheckFailedError)
