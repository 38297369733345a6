"""Trains on this machine. What training needs is imported late, so that `check` starts quickly."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING

from orchestrator.data.decoding import OnProgress
from orchestrator.launchers.base import Finalize, Launcher, Task
from orchestrator.launchers.placement import choose_placement, local_machine
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Placement, Result, RunPlan
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec
from orchestrator.storage.locations import Location, absolute
from orchestrator.training.user_callbacks import NO_CALLBACKS, CallbackList

if TYPE_CHECKING:
    from orchestrator.launchers.ray.private import PrivateRay
    from orchestrator.training.speed import Speed


class LocalLauncher(Launcher):
    """Uses a single device from this process, and several workers or trials on a private Ray."""

    def __init__(
        self, callbacks: CallbackList = NO_CALLBACKS, shared_ray: "PrivateRay | None" = None
    ) -> None:
        self.callbacks, self.shared_ray = callbacks, shared_ray
        self.preloaded_ray: PrivateRay | None = None

    @contextmanager
    def preloading_ray(self, spec: Spec) -> Iterator[None]:
        needs_ray = spec.has_trials or spec.resources.workers not in ("auto", 1)
        # `model: auto` times this machine first, and seldom needs Ray.
        if self.shared_ray or spec.model.auto or not needs_ray:
            yield
            return
        from orchestrator.launchers.ray.private import PrivateRay

        with closing(ray := PrivateRay(self.callbacks)):
            ray.preload()
            self.preloaded_ray = ray
            yield

    def preload_backbone(self, spec: Spec, classes: int) -> object:
        if not spec.model.backbone:
            return None
        from orchestrator.models.backbones import preload_backbone

        return preload_backbone(spec.model, classes, spec.seed)

    def prepare(self, spec: Spec, plan: RunPlan, parent: Location) -> tuple[Placement, str | None]:
        from orchestrator.launchers.world_size import time_world_size

        machine = local_machine(spec.resources.device)
        placement = choose_placement(spec, plan.data, machine, time_world_size)
        if spec.has_trials or placement.runner != "process":
            self.callbacks.copy()  # This refuses callbacks that cannot be copied.
        return placement, None

    def measure_speed(self, placement: Placement) -> "Speed":
        from orchestrator.training.speed import measure_speed

        return measure_speed(placement.device, placement.precision)

    def fetch_weights(self, model: ModelSpec, on_progress: OnProgress, *, offline: bool) -> None:
        from orchestrator.models.backbones import fetch_weights

        # The workers of a private Ray cannot download for themselves.
        fetch_weights(model, on_progress, offline=offline)

    def run(self, folder: RunFolder, finalize: Finalize) -> Result:
        import torch

        from orchestrator.devices.hardware import get_device
        from orchestrator.devices.threads import limited_threads
        from orchestrator.launchers.ray.runtime import run_on_ray
        from orchestrator.launchers.worker import fit, fit_auto
        from orchestrator.training.distributed import DistributedContext

        placement = folder.manifest().placement
        device = torch.device(placement.device)
        # What a callback remembers of one run of a sweep must not reach the next.
        callbacks = self.callbacks.copy() if self.shared_ray else self.callbacks
        try:
            with limited_threads():
                if placement.runner == "process":
                    train = fit_auto if folder.spec.model.auto else fit
                    train(folder, DistributedContext(device), user_callbacks=callbacks)
                else:
                    with self._ray_for([placement], folder.logs) as ray:
                        ray.call(run_on_ray, RunFolder(absolute(folder.path)))
                return finalize(folder)
        finally:
            get_device(device).release_memory()

    @contextmanager
    def sharing_ray(self, placements: Sequence[Placement], logs: Location) -> Iterator[Launcher]:
        with self._ray_for(placements, logs) as ray:
            yield LocalLauncher(self.callbacks, ray)

    def run_tasks(self, tasks: Sequence[Task], placement: Placement) -> list[str | None]:
        from orchestrator.launchers.ray.runtime import run_tasks_on_ray

        assert self.shared_ray
        return self.shared_ray.call(run_tasks_on_ray, tasks, placement)

    def _ray_for(
        self, placements: Sequence[Placement], logs: Location
    ) -> "AbstractContextManager[PrivateRay]":
        from orchestrator.launchers.ray.private import PrivateRay

        if self.shared_ray:
            return nullcontext(self.shared_ray)
        return (self.preloaded_ray or PrivateRay(self.callbacks)).sized_for(placements, logs)
