"""Training and prediction leave the caller's process as they found it."""

import json
import os
import platform
import subprocess
import sys

import pytest
from helpers import tiny_file

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")

SCRIPT = """
import ctypes, json
import numpy as np
import torch
import orchestrator
from orchestrator.training.trainer import Trainer

class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e f g h".split()]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = MallocInfo

def state():
    # The block is larger than all that is free in the heap, and its pages are never touched.
    before = libc.mallinfo2()
    block = np.empty(before.arena + (64 << 20), np.uint8)
    is_mapped = libc.mallinfo2().mapped > before.mapped
    del block
    is_returned = libc.mallinfo2().arena < before.arena + (32 << 20)
    return [is_mapped, is_returned, torch.get_num_threads(), torch.is_grad_enabled()]

def train_step(self, batch, original=Trainer.train_step):
    if "training" not in states:
        states["training"] = state()
    original(self, batch)

Trainer.train_step, states = train_step, {"before": state()}
run = orchestrator.submit("tiny.yaml")
states["trained"] = state()
run.predict(np.zeros((28, 28), np.uint8)), run.evaluate()
states["predicted"] = state()
try:
    orchestrator.submit("tiny.yaml", overrides={"train.optimizer": {"name": "sgd", "lr": 1e30}})
except orchestrator.RunError:
    states["failed"] = state()
print(json.dumps(states))
"""


@pytest.mark.parametrize(
    ("environment", "maps_large_blocks"),
    [
        ({}, True),
        ({"MALLOC_MMAP_MAX_": "0"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0"}, False),
    ],
    ids=["default", "variable", "tunable"],
)
def test_malloc_keeps_freed_memory_only_during_a_call(environment, maps_large_blocks):
    tiny_file()
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | environment
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    states = json.loads(done.stdout.splitlines()[-1])
    assert states["before"][:2] == [maps_large_blocks, True]
    assert states["training"][:2] == [False, False]
    assert states["trained"] == states["predicted"] == states["failed"] == states["before"]
