"""Exact scores, always computed in fp32."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.loader import BatchLoader
from orchestrator.devices.hardware import exact_kernels
from orchestrator.models.classifier import Classifier
from orchestrator.models.plan import ModelPlan
from orchestrator.runs.records.training import MOST_MATRIX_CLASSES, ClassCounts, Scores
from orchestrator.training.distributed import DistributedContext

# Values in a batch's widest layer: few enough for a CPU's cache, or many enough to fill a GPU.
_BATCH_VALUES = {"cpu": 1 << 22, "cuda": 1 << 26}
_MOST_IMAGES = 8192
_MOST_CONFUSIONS = 1000


def evaluation_batch(model_plan: ModelPlan, device: torch.device) -> int:
    return min(max(_BATCH_VALUES[device.type] // model_plan.widest, 1), _MOST_IMAGES)


def score(
    classifier: Classifier, model_plan: ModelPlan, feed: BatchLoader, team: DistributedContext
) -> Scores:
    batches = feed.in_order(evaluation_batch(model_plan, team.device))
    return score_batches(classifier, model_plan.classes, batches, team)


@torch.no_grad()
def score_batches(
    classifier: Classifier,
    classes: int,
    batches: Iterable[tuple[Tensor, Tensor]],
    team: DistributedContext,
) -> Scores:
    """Scores this worker's batches together with those of the other workers.

    Its time and memory grow with the images and with the classes, but not with their square.
    """
    # The sum of the losses, and the sum of their squares.
    sums = torch.zeros(2, dtype=torch.float64, device=team.device)
    # Each image's cell of the confusion matrix, counted row by row. They share one buffer, because
    # a small tensor for each batch would fragment the heap, and memory would grow with every batch.
    cells, seen = torch.zeros(0, dtype=torch.int64, device=team.device), 0
    classifier.eval()
    with exact_kernels(tuned=False):
        for pixels, labels in batches:
            log_probs = classifier(pixels)
            losses = F.nll_loss(log_probs, labels, reduction="none").double()
            sums += torch.stack([losses.sum(), losses.square().sum()])
            first, seen = seen, seen + len(labels)
            if seen > len(cells):
                cells = F.pad(cells, (0, seen))
            cells[first:seen] = labels.long() * classes + log_probs.argmax(dim=1)
    all_cells = _all_gather(cells[:seen], team).cpu()
    count = len(all_cells)
    loss, mean_square = (each / count for each in team.sum(sums).tolist())
    per_class = _count_per_class(all_cells, classes)
    recalls = torch.tensor(per_class.correct).double() / torch.tensor(per_class.images)
    matrix = None
    if classes <= MOST_MATRIX_CLASSES:
        matrix = all_cells.bincount(minlength=classes**2).view(classes, classes).tolist()
    return Scores(
        accuracy=sum(per_class.correct) / count,
        balanced_accuracy=float(recalls.nanmean()),
        loss=loss,
        loss_std=math.sqrt(max(mean_square - loss * loss, 0)),
        count=count,
        confusion=matrix,
        per_class=None if matrix else per_class,
    )


def _all_gather(values: Tensor, team: DistributedContext) -> Tensor:
    """Joins the workers' values, which may differ in number, by summing zero-padded copies."""
    if team.size == 1:
        return values
    own_length = values.new_zeros(team.size)
    own_length[team.rank] = len(values)
    lengths = team.sum(own_length).tolist()
    return team.sum(F.pad(values, (sum(lengths[: team.rank]), sum(lengths[team.rank + 1 :]))))


def _count_per_class(cells: Tensor, classes: int) -> ClassCounts:
    truths, answers = cells // classes, cells % classes
    wrong_cells, images = cells[truths != answers].unique(return_counts=True)
    commonest = images.argsort(descending=True, stable=True)[:_MOST_CONFUSIONS]
    confusions = zip(wrong_cells[commonest].tolist(), images[commonest].tolist(), strict=True)
    return ClassCounts(
        images=truths.bincount(minlength=classes).tolist(),
        answers=answers.bincount(minlength=classes).tolist(),
        correct=truths[truths == answers].bincount(minlength=classes).tolist(),
        confusions=[(cell // classes, cell % classes, count) for cell, count in confusions],
    )
