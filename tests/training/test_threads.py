"""Runs in several threads of one process do not disturb each other, or their caller."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import NOISY_LAYERS, checkpoint_tensors, tiny, untimed

from orchestrator import submit

NOISY_MODULE = """
import random

import numpy as np
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(784, classes)

    def forward(self, x):
        if self.training:
            x = x * random.uniform(0.8, 1.2) + np.random.normal(0, 0.1)
        return self.head(self.drop(x.flatten(1)))
"""
TINY_VIT = {"embed_dim": 8, "depth": 2, "num_heads": 1, "img_size": 32, "drop_path_rate": 0.2}


def global_state():
    cudnn = torch.backends.cudnn
    numpy_state = np.random.get_state()
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy_state[1].tolist()
    return generators, numpy_state[2], cudnn.benchmark, cudnn.allow_tf32


@pytest.mark.parametrize(
    "model",
    [
        {"layers": NOISY_LAYERS},
        {"module": "net.py:Net"},
        {"backbone": "timm/test_vit", "pretrained": False, "input_size": 32, "args": TINY_VIT},
    ],
    ids=["layers", "module", "backbone"],
)
def test_three_threads_with_one_seed_give_the_result_of_one_alone(model):
    Path("net.py").write_text(NOISY_MODULE)
    spec = tiny({"model": model, "train.batch_size": 16})
    alone, before = submit(spec), global_state()
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(submit, [spec] * 3))
    assert global_state() == before
    assert len({run.path for run in together}) == 3
    for run in together:
        assert untimed(run.history) == untimed(alone.history)
        torch.testing.assert_close(
            checkpoint_tensors(run.path), checkpoint_tensors(alone.path), rtol=0, atol=0
        )
