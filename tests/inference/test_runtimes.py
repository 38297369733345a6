"""`predict` gives PyTorch's answers with ONNX Runtime, from a cache that is never out of date."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny
from PIL import Image

import orchestrator
from orchestrator.inference import onnx_cache, runtimes
from orchestrator.inference.chunks import list_inputs
from orchestrator.inference.onnx_predictor import OnnxPredictor
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder

IMAGES = np.random.default_rng(0).integers(0, 256, (7, 28, 28, 1), np.uint8)
LAYERS = [
    {"conv": {"filters": 4, "activation": "relu"}},
    "max_pool",
    "avg_pool",
    {"dense": "classes"},
]
BRANCHING = """
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, classes):
        super().__init__(784, classes)

    def forward(self, images):
        logits = super().forward(images.flatten(1))
        return torch.stack([x if x[0] > 0 else 2 * x for x in logits])
"""
IN_A_NEW_PROCESS = """
import json, sys, orchestrator
(found,) = orchestrator.load_run(sys.argv[1]).predict("new.png")
print(json.dumps([found.confidence, "torch" in sys.modules]))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    spec = tiny({"model.layers": LAYERS, "data.test_augment": ["flip"]})
    return orchestrator.submit(spec, out=tmp_path_factory.mktemp("runtimes") / "run")


@pytest.fixture
def folder(trained, empty_cache):
    return RunFolder(shutil.copytree(trained.path, Path("run").absolute()))


def assert_answers_as_pytorch(folder, kind=OnnxPredictor):
    model = runtimes.cpu_predictor(folder)
    assert isinstance(model, kind)
    found, expected = model.answer(IMAGES), runtimes.pytorch_predictor(folder).answer(IMAGES)
    assert found.values == pytest.approx(expected.values, abs=1e-5)
    assert found.labels.tolist() == expected.labels.tolist()
    assert found.unfamiliar.tolist() == expected.unfamiliar.tolist()
    return found


def test_a_later_process_needs_no_pytorch_and_leaves_no_telemetry(folder):
    Image.fromarray(IMAGES[0, ..., 0]).save("new.png")
    (first,) = orchestrator.load_run(folder.path).predict("new.png")
    (home := Path("home").absolute()).mkdir()
    variables = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(home)}
    for name in ("ORT_DISABLE_TELEMETRY", "CI"):
        variables.pop(name, None)
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, folder.path]
    assert json.loads(subprocess.check_output(command, env=variables)) == [first.confidence, False]
    assert not list(home.iterdir())  # With telemetry, a device's id would be there.


def test_the_cache_follows_the_model(folder):
    first = assert_answers_as_pytorch(folder)
    orchestrator.set_threshold(folder.path, "3", recall=1.0)
    assert_answers_as_pytorch(folder)
    orchestrator.resume(folder.path, epochs=4)
    assert not np.allclose(assert_answers_as_pytorch(folder).values, first.values)


@pytest.mark.parametrize("name", ["graph.onnx", "weights.bin"])
def test_a_damaged_graph_is_replaced_and_the_cache_lists_and_clears_it(folder, name):
    assert_answers_as_pytorch(folder)
    whole = (file := onnx_cache.cache_entry(folder) / name).read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    assert_answers_as_pytorch(folder)
    assert file.stat().st_size > len(whole) // 2
    assert [each.source for each in orchestrator.list_cache()] == ["models for predict and serve"]
    orchestrator.clear_cache()
    assert not file.exists()


def test_only_the_last_models_are_kept(folder, monkeypatch):
    monkeypatch.setattr(onnx_cache, "_MOST_MODELS", 1)
    for each in (folder, other := RunFolder(shutil.copytree(folder.path, Path("other")))):
        runtimes.cpu_predictor(each)
    kept = onnx_cache.cache_entry(other)
    assert set(kept.parent.iterdir()) == {kept}


def test_a_cache_that_cannot_be_written_does_no_harm(folder, empty_cache):
    empty_cache.touch()
    assert_answers_as_pytorch(folder)


def test_a_graph_that_answers_otherwise_is_not_used(folder, monkeypatch):
    relu = torch.nn.ReLU.forward
    monkeypatch.setattr(
        torch.nn.ReLU, "forward", lambda self, x: -x if torch.jit.is_tracing() else relu(self, x)
    )
    assert_answers_as_pytorch(folder, Predictor)
    assert not onnx_cache.cache_entry(folder).exists()


def test_code_that_branches_on_its_input_stays_in_pytorch():
    Path("net.py").write_text(BRANCHING)
    folder = RunFolder(orchestrator.submit(tiny({"model": {"module": "net.py:Net"}})).path)
    assert not runtimes.suits_onnx(folder, list_inputs(IMAGES))
    assert_answers_as_pytorch(folder, Predictor)


def test_a_gpu_is_started_only_for_many_pictures(folder, monkeypatch):
    few, many = (list_inputs(["new.png"] * count) for count in (2, 100))
    monkeypatch.setattr(runtimes, "can_use_gpu", lambda _: True)
    assert runtimes.suits_onnx(folder, few)
    assert not runtimes.suits_onnx(folder, many)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_a_driver_without_a_usable_gpu_leaves_the_model_with_onnx_runtime(folder, monkeypatch):
    monkeypatch.setattr(runtimes, "_GPU_DRIVERS", [os.devnull])
    assert runtimes.suits_onnx(folder, list_inputs(["new.png"] * 100))
