"""What a spec comes to on its data, worked out without PyTorch or Ray."""

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.data.sampling import batch_sizes
from orchestrator.data.targets import class_weights
from orchestrator.errors import SpecError
from orchestrator.models.blueprint import Blueprint, draw_up
from orchestrator.models.table import layer_rows
from orchestrator.runs.records import DataSummary, Outline
from orchestrator.spec.model import BatchNorm
from orchestrator.spec.root import Spec


def outline(spec: Spec) -> Outline:
    data = summarise(load_dataset(spec.data))
    blueprint = trainable_blueprint(spec, data)
    return Outline(
        name=spec.name,
        data=data,
        layers=list(layer_rows(blueprint.nodes)),
        parameters=blueprint.parameters,
    )


def trainable_blueprint(spec: Spec, data: DataSummary, norm_groups: int = 1) -> Blueprint:
    """`norm_groups` is how many workers each compute batch norm on their own share."""
    blueprint = draw_up(spec.model, data.shape, len(data.classes))
    class_weights(spec.train, data)  # Refuses a name that is no class.
    smallest_batch = min(batch_sizes(data.count("train"), spec.train.batch_size))
    if smallest_batch // (norm_groups * spec.train.accumulate) < 2:
        for node in blueprint.walk():
            if isinstance(node.layer, BatchNorm) and node.input[1:] in ((), (1, 1)):
                raise SpecError(
                    node.path,
                    "batch norm needs at least two images in every pass; raise train.batch_size, "
                    "or lower train.accumulate or resources.workers",
                )
    return blueprint
