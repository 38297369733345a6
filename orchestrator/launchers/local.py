"""Where a run is carried out. This is the local machine; `cluster.site` is the other."""

from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import Decoded
from orchestrator.launchers.machine import this_machine
from orchestrator.launchers.placement import place
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Placement, Result, RunPlan
from orchestrator.spec.root import Spec
from orchestrator.spec.space import searched_models
from orchestrator.storage.locations import Location
from orchestrator.training.plan import decode_data


class LocalLauncher:
    def decode(self, spec: Spec, on_progress: OnProgress) -> Decoded:
        """The spec's data, from the cache if it is there."""
        return decode_data(spec, on_progress)

    def prepare(
        self, spec: Spec, outline: RunPlan, parent: Location
    ) -> tuple[Placement, str | None]:
        """Readies the hardware for a run under `parent`, and says where it published the data."""
        placement = place(spec, outline.data, this_machine(spec.resources.device))
        _fetch_pretrained_weights(spec, outline.data)
        return placement, None

    def train_and_finalize(self, folder: RunFolder) -> Result:
        import torch

        from orchestrator.devices.hardware import return_freed_memory
        from orchestrator.launchers.finalize import finalize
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
    """Once, before there is a run to fail, and for workers that do not go online."""
    models = searched_models(spec)
    if any(model.backbone and model.pretrained for model in models):
        from orchestrator.models.backbones import make_backbone

        for model in {each.backbone: each for each in models if each.backbone}.values():
            make_backbone(model, len(data.classes), with_weights=True)
