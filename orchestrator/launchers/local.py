"""Trains on this machine. What training needs is imported late, so that `check` starts quickly."""

from contextlib import suppress

from orchestrator.errors import SpecError
from orchestrator.launchers.base import Finalize, Launcher
from orchestrator.launchers.placement import choose_placement, local_machine
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Placement, Result, RunPlan
from orchestrator.spec.root import Spec
from orchestrator.spec.space import searched_models
from orchestrator.storage.locations import Location


class LocalLauncher(Launcher):
    """Runs a single worker in this process, and several workers or trials on a private Ray."""

    def preload_backbone(self, spec: Spec, classes: int) -> object:
        if spec.model.backbone:
            from orchestrator.models.backbones import make_backbone, needs_download

            # A download waits until the spec has been checked, and planning explains any failure.
            with suppress(SpecError, ValueError):
                if not needs_download(spec.model):
                    return make_backbone(spec.model, classes, spec.seed, with_weights=True)
        return None

    def prepare(self, spec: Spec, plan: RunPlan, parent: Location) -> tuple[Placement, str | None]:
        placement = choose_placement(spec, plan.data, local_machine(spec.resources.device))
        _fetch_pretrained_weights(spec, plan.data)
        return placement, None

    def run(self, folder: RunFolder, finalize: Finalize) -> Result:
        import torch

        from orchestrator.devices.global_state import return_freed_memory
        from orchestrator.launchers.ray.private import run_on_private_ray
        from orchestrator.launchers.worker import fit
        from orchestrator.training.distributed import DistributedContext

        placement = folder.manifest().placement
        if placement.runner == "process":
            fit(folder, DistributedContext(torch.device(placement.device)))
        else:
            run_on_private_ray(folder)
        result = finalize(folder)
        return_freed_memory()
        return result


def _fetch_pretrained_weights(spec: Spec, data: DataSummary) -> None:
    """Download the weights before a run exists, and for workers that stay offline."""
    models = searched_models(spec)
    if any(model.backbone and model.pretrained for model in models):
        from orchestrator.models.backbones import make_backbone

        for model in {each.backbone: each for each in models if each.backbone}.values():
            make_backbone(model, len(data.classes), spec.seed, with_weights=True)
