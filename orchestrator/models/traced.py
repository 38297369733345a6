"""Keeps an earlier import path working."""

from orchestrator.models.backbones import backbone_side as backbone_side
from orchestrator.models.build import Adapter as Adapter
from orchestrator.models.build import freeze_all_but_head as freeze_all_but_head
from orchestrator.models.tracing import require_reliable_predictions as require_reliable_predictions
