"""How long a run takes to start, and how near it comes to the machine's peak FLOP/s."""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from work import ROOT, ours, seconds_to_first_step, write_work

from orchestrator.devices.hardware import best_device, fastest_precision, get_device
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.models.plan import plan_model
from orchestrator.spec.loading import load_spec
from orchestrator.spec.model import MatrixLayer

DEVICE = best_device()
STARTS = {
    "one worker": "resources.workers=1",
    "a search": "tune={trials: 2, space: {train.optimizer.lr: {loguniform: [1e-4, 1e-2]}}}",
    "two workers": "resources={workers: 2, device: cpu}",
}
IMAGES = {"cnn": 20_000, "vgg16": 60_000 if DEVICE.type == "cuda" else 1_500}
ROUNDS = 3


def peak_flops():
    """Return the operations a second in the fastest of several large products."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    dtype = get_device(DEVICE, fastest_precision(DEVICE)).dtype
    matrix, seconds = torch.randn(side, side, device=DEVICE).to(dtype), []
    for _ in range(30):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def training_flops(folder, images):
    """The backward pass has two products for each one forward, but one in the first layer."""
    model_plan = plan_model(load_spec(folder / "spec.json")[0].model, (1, 28, 28), 10)
    first = next(node for node in model_plan.walk() if isinstance(node.layer, MatrixLayer))
    result = ours(folder).output
    held_out, forward = result["validation"]["count"], model_plan.multiply_adds
    products = (images - held_out) * (
        3 * forward - first.layer.multiply_adds(first.input, first.output)
    ) + held_out * forward
    return 2 * products / result["history"][-1]["seconds"]


@keep_freed_memory()
def main(folder):
    for name, images in IMAGES.items():
        changes = {"train.epochs": 2, "data.limit": images, "train.optimizer.lr": 1e-4}
        write_work(folder, ROOT / "specs" / f"{name}.yaml", changes)
        peak, flops = peak_flops(), training_flops(folder, images)
        print(f"{name}: {flops / 1e9:,.0f} of {peak / 1e9:,.0f} GFLOP/s, {flops / peak:.0%}")
    write_work(folder, ROOT / "specs" / "mlp.yaml", {"train.epochs": 1})
    for name, setting in STARTS.items():
        runs = (folder / f"{name} {number}" for number in range(ROUNDS))
        seconds = [seconds_to_first_step(folder / "spec.json", run, setting) for run in runs]
        print(f"{name}: first step after {median(seconds):.1f} s, at most {max(seconds):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
