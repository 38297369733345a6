"""What a spec comes to on its data, worked out without PyTorch or Ray."""

import math

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.data.sampling import batch_sizes
from orchestrator.data.targets import class_weights
from orchestrator.errors import SpecError
from orchestrator.models.blueprint import Blueprint, draw_up
from orchestrator.models.table import layer_rows
from orchestrator.runs.records import DataSummary, Outline
from orchestrator.spec.changes import spec_at
from orchestrator.spec.model import BatchNorm
from orchestrator.spec.root import Spec
from orchestrator.spec.train import TrainSpec


def outline(spec: Spec) -> Outline:
    data = summarise(load_dataset(spec.data))
    blueprint = trainable_blueprint(spec, data)
    return Outline(
        name=spec.name,
        data=data,
        layers=list(layer_rows(blueprint.nodes)),
        parameters=blueprint.parameters,
    )


def trainable_blueprint(
    spec: Spec, data: DataSummary, workers: int = 1, device: str = "cpu"
) -> Blueprint:
    blueprint = draw_up(spec.model, data.shape, len(data.classes))
    class_weights(spec.train, data)  # Refuses a name that is no class.
    for epoch in (1, *(change.epoch for change in spec.changes)):
        _check_norms(blueprint, spec_at(spec, epoch).train, data.count("train"), workers, device)
    return blueprint


def _check_norms(
    blueprint: Blueprint, train: TrainSpec, images: int, workers: int, device: str
) -> None:
    smallest_pass = min(batch_sizes(images, train.batch_size)) // train.accumulate
    # GPUs pool their statistics, but in mixed precision mismatch the exchange on an empty pass.
    sharing = workers if device == "cuda" else 1
    for node in blueprint.walk():
        needed = 2 if node.input[1:] in ((), (1, 1)) else int(sharing > 1)
        if (
            isinstance(node.layer, BatchNorm)
            and smallest_pass < math.ceil(needed / sharing) * workers
        ):
            raise SpecError(
                node.path,
                "batch norm needs at least two images in every pass, and one for each GPU; raise "
                "train.batch_size, or lower train.accumulate or resources.workers",
            )
