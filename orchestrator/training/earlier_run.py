"""Starts a network from the weights of the run that `model.from_run` names."""

import torch
from torch import nn

from orchestrator.errors import SpecError
from orchestrator.models.blocks import parameter_depths
from orchestrator.models.build import build_network
from orchestrator.models.parameters import load_weights
from orchestrator.models.plan import ModelPlan
from orchestrator.runs.earlier import earlier_card, earlier_run
from orchestrator.runs.records.data import DataSummary
from orchestrator.training.checkpoints import read_tensors


def require_fitting_weights(plan: ModelPlan, data: DataSummary) -> None:
    """Raise `SpecError` if the earlier run's weights are damaged, or are for another network."""
    load_earlier_weights(build_network(plan, torch.device("cpu")), plan, data)


def load_earlier_weights(network: nn.Module, plan: ModelPlan, data: DataSummary) -> None:
    """Load them into an initialised network. In the head, only a new class keeps its fresh row."""
    folder, card, classes = earlier_run(plan.model), earlier_card(plan.model), data.classes
    earlier_classes = card.classes if card.task == data.task else []
    tensors = read_tensors(folder.weights_file)[0]
    stored = {name[2:]: each for name, each in tensors.items() if name.startswith("0.")}
    earlier_rows = {name: row for row, name in enumerate(earlier_classes)}
    rows = [row for row, name in enumerate(classes) if name in earlier_rows]
    sources = [earlier_rows[classes[row]] for row in rows]
    depths = parameter_depths(network, plan.heads)
    heads = {name.rpartition(".")[0] for name, depth in depths.items() if depth == 0}
    try:
        for name, fresh in network.state_dict().items():
            if name.rpartition(".")[0] in heads and fresh.shape[:1] == (len(classes),):
                # A backbone's head has another width for another number of bands.
                if not plan.model.backbone or fresh.shape[1:] == stored[name].shape[1:]:
                    fresh[rows] = stored[name][sources].to(fresh.device)
                stored[name] = fresh
        load_weights(network, stored)
    except (RuntimeError, KeyError, IndexError):
        raise SpecError(
            "model.from_run", f"the weights of {folder.path} do not fit this network"
        ) from None
