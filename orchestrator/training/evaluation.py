"""Exact scores, always computed in fp32."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.feed import Feed
from orchestrator.models.blueprint import Blueprint
from orchestrator.models.classifier import Classifier
from orchestrator.runs.records.training import Scores
from orchestrator.training.hardware import exact_kernels
from orchestrator.training.team import Team

# Values in a batch's widest layer: few enough for a CPU's cache, or many enough to fill a GPU.
_BATCH_VALUES = {"cpu": 1 << 22, "cuda": 1 << 26}
_MOST_IMAGES = 8192


def evaluation_batch(blueprint: Blueprint, device: torch.device) -> int:
    return min(max(_BATCH_VALUES[device.type] // blueprint.widest, 1), _MOST_IMAGES)


def score(classifier: Classifier, blueprint: Blueprint, feed: Feed, team: Team) -> Scores:
    batches = feed.in_order(evaluation_batch(blueprint, team.device))
    return score_batches(classifier, blueprint.classes, batches, team)


@torch.no_grad()
def score_batches(
    classifier: Classifier, classes: int, batches: Iterable[tuple[Tensor, Tensor]], team: Team
) -> Scores:
    loss = torch.zeros((), dtype=torch.float64, device=team.device)
    cells = torch.zeros(classes * classes, dtype=torch.int64, device=team.device)
    classifier.eval()
    with exact_kernels(tuned=False):
        for pixels, labels in batches:
            log_probs = classifier(pixels)
            loss += F.nll_loss(log_probs, labels, reduction="none").sum(dtype=torch.float64)
            cells.index_add_(0, labels * classes + log_probs.argmax(dim=1), torch.ones_like(labels))
    confusion = team.sum(cells).view(classes, classes).cpu()
    counts, hits = confusion.sum(dim=1).double(), confusion.diagonal().double()
    count = int(counts.sum())
    return Scores(
        accuracy=float(hits.sum()) / count,
        balanced_accuracy=float((hits / counts).nanmean()),
        loss=float(team.sum(loss)) / count,
        count=count,
        confusion=confusion.tolist(),
    )
