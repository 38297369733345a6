"""What a spec comes to on its data. For a list of layers, this needs neither PyTorch nor Ray."""

import math

from orchestrator.data.cache import USUAL_SIDE, load_decoded
from orchestrator.data.dataset import Dataset, summarise
from orchestrator.data.decoding import OnProgress, quietly
from orchestrator.data.images import Decoded
from orchestrator.data.sampling import batch_sizes
from orchestrator.data.targets import class_weights
from orchestrator.errors import SpecError
from orchestrator.models.blueprint import Blueprint
from orchestrator.models.drawing import draw_up
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Outline
from orchestrator.spec.changes import spec_at
from orchestrator.spec.root import Spec
from orchestrator.spec.train import TrainSpec


def decode_data(spec: Spec, on_progress: OnProgress = quietly) -> Decoded:
    return load_decoded(spec.data, _largest_side(spec), on_progress)


def outline(spec: Spec, dataset: Dataset) -> Outline:
    data = summarise(dataset, _largest_side(spec))
    blueprint = trainable_blueprint(spec, data)
    return Outline(
        name=spec.name, data=data, layers=blueprint.rows, parameters=blueprint.parameters
    )


def trainable_blueprint(
    spec: Spec, data: DataSummary, workers: int = 1, device: str = "cpu"
) -> Blueprint:
    blueprint = draw_up(spec.model, data.shape, len(data.classes))
    class_weights(spec.train, data)  # Refuses a name that is no class.
    for epoch in (1, *(change.epoch for change in spec.changes)):
        _check_norms(blueprint, spec_at(spec, epoch).train, data.count("train"), workers, device)
    return blueprint


def _largest_side(spec: Spec) -> int:
    if not spec.model.backbone or spec.data.size or spec.data.is_built_in:
        return USUAL_SIDE
    from orchestrator.models.foreign import backbone_side

    return backbone_side(spec.model)


def _check_norms(
    blueprint: Blueprint, train: TrainSpec, images: int, workers: int, device: str
) -> None:
    smallest_pass = min(batch_sizes(images, train.batch_size)) // train.accumulate
    # GPUs pool their statistics, but in mixed precision mismatch the exchange on an empty pass.
    sharing = workers if device == "cuda" else 1
    for norm in blueprint.norms:
        needed = 2 if norm.is_flat else int(sharing > 1)
        if smallest_pass < math.ceil(needed / sharing) * workers:
            raise SpecError(
                norm.path,
                "batch norm needs at least two images in every pass, and one for each GPU; raise "
                "train.batch_size, or lower train.accumulate or resources.workers",
            )
