"""When a run has trained enough."""

import math

from orchestrator.runs.records.run import Span
from orchestrator.runs.records.training import History
from orchestrator.spec.train import TrainSpec


def is_done(history: History, span: Span, train: TrainSpec) -> bool:
    if len(history.epochs) >= span.last_epoch:
        return True
    if train.early_stopping is None:
        return False
    # Each schedule gets its own patience, since a rate that rises again sets the score back.
    to_beat, waited = -math.inf, 0
    for epoch in history.epochs[span.first_epoch - 1 :]:
        waited += 1
        if (objective := epoch.objective(train.metric)) > to_beat + train.early_stopping.min_delta:
            to_beat, waited = objective, 0
    return waited >= train.early_stopping.patience
