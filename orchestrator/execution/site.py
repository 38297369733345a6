"""Where a run is carried out. This is the local machine; `cluster.site` is the other."""

from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import Decoded
from orchestrator.execution.machine import this_machine
from orchestrator.execution.outline import decode_data
from orchestrator.execution.placement import place
from orchestrator.locations import Location
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Outline, Placement, Result
from orchestrator.spec.root import Spec
from orchestrator.spec.space import searched_models


class Site:
    def decode(self, spec: Spec, on_progress: OnProgress) -> Decoded:
        """The spec's data, from the cache if it is there."""
        return decode_data(spec, on_progress)

    def prepare(
        self, spec: Spec, outline: Outline, parent: Location
    ) -> tuple[Placement, str | None]:
        """Readies the hardware for a run under `parent`, and says where it published the data."""
        placement = place(spec, outline.data, this_machine(spec.resources.device))
        _fetch_pretrained_weights(spec, outline.data)
        return placement, None

    def train_and_conclude(self, folder: RunFolder) -> Result:
        import torch

        from orchestrator.execution.conclusion import conclude
        from orchestrator.execution.private_ray import run_on_private_ray
        from orchestrator.training.fit import fit
        from orchestrator.training.hardware import return_freed_memory
        from orchestrator.training.team import Team

        placement = folder.manifest().placement
        if placement.runner == "process":
            fit(folder, Team(torch.device(placement.device)))
        else:
            run_on_private_ray(folder)
        result = conclude(folder)
        return_freed_memory()
        return result


def _fetch_pretrained_weights(spec: Spec, data: DataSummary) -> None:
    """Once, before there is a run to fail, and for workers that do not go online."""
    models = searched_models(spec)
    if any(model.backbone and model.pretrained for model in models):
        from orchestrator.models.backbones import make_backbone

        for model in {each.backbone: each for each in models if each.backbone}.values():
            make_backbone(model, len(data.classes), with_weights=True)
