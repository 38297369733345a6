"""The multiclass task computes what PyTorch's own functions do."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from orchestrator.tasks.base import Batch
from orchestrator.tasks.multiclass import Multiclass


def test_the_loss_is_smoothed_cross_entropy_with_a_weight_for_each_image():
    weights, labels = np.array([0.5, 1, 3]), torch.tensor([0, 2, 2, 1])
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    task = Multiclass([1, 1, 2], smoothing=0.2, weights=weights)
    loss, plain, correct = task.loss(logits, Batch(logits, labels, task.encode(labels), 4), 0.25)
    each = F.cross_entropy(logits, labels, label_smoothing=0.2, reduction="none")
    assert loss.item() == pytest.approx(np.mean(each.numpy() * weights[labels.numpy()]))
    assert plain.item() == pytest.approx(F.cross_entropy(logits, labels, reduction="sum").item())
    assert correct == (logits.argmax(dim=1) == labels).sum()


def test_the_baseline_guesses_by_class_frequency():
    entropy = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    assert Multiclass([30, 0, 10]).baseline == pytest.approx((entropy, 0.75, math.log(3)))
