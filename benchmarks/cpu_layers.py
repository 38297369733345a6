"""What each of our CPU layers gains: a whole training step's time without it, over that with it.

The two take turns in one process, so that a change in the machine's speed hits both alike.
All other layers stay on, except for the fused kernels, which only long runs use.

To stand in for a processor without AVX-512, pass --only-fp32 and set:

    ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 NUMBA_CPU_NAME=znver3 NUMBA_CPU_FEATURES=
"""

import argparse
import time
from contextlib import nullcontext
from functools import partial
from statistics import median
from unittest.mock import patch

import torch
from torch import nn
from training_speed import NETWORKS
from work import ROOT

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.devices import cpu_convolution
from orchestrator.devices.cpu_convolution import Linear
from orchestrator.devices.cpu_layers import AvgPool, BitDropout, LayoutKeepingFlatten, MaxPool
from orchestrator.devices.hardware import fastest_precision
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.models.build import build_network, initialise
from orchestrator.models.fusion import fuse_layers
from orchestrator.models.plan import plan_model
from orchestrator.search.candidates import DINOV2_S
from orchestrator.spec.loading import load_spec
from orchestrator.spec.model import ModelSpec
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory

CPU = torch.device("cpu")
SECONDS_FOR_A_CELL, FEWEST_TURNS = 0.8, 3


def without(layer):
    """Give one of our layers the `forward` of PyTorch's."""
    return lambda *_: (nullcontext(), patch.object(layer, "forward", layer.__base__.forward))


def without_winograd(trainer, plan):
    """It is measured also on processors where the product leaves it off."""
    return [patch.object(cpu_convolution, "_WINOGRAD_PAYS", each) for each in (True, False)]


def without_middle_tap(trainer, plan):
    return nullcontext(), patch.object(
        cpu_convolution, "_middle_tap", partial(torch.conv2d, padding=1)
    )


def in_written_order(trainer, plan):
    layers = nn.Sequential(*(trainer.model.get_submodule(node.name) for node in plan.nodes))
    return nullcontext(), patch.object(trainer, "parallel_model", layers)


def with_fused_kernels(trainer, plan):
    fused = fuse_layers(trainer.model, plan, trainer.device, images=10**12)
    return patch.object(trainer, "parallel_model", fused), nullcontext()


# Each layer has a function that gives the contexts in which it is on and off, and its networks.
LAYERS = {
    "Fused kernels": (with_fused_kernels, ["cnn", "cnn_deep", "cnn_padded", "cnn_small"]),
    "Winograd": (without_winograd, ["vgg16"]),
    "The middle tap": (without_middle_tap, ["vgg16"]),
    "Pooling before the ReLU": (in_written_order, ["cnn"]),
    "AvgPool": (without(AvgPool), ["lenet"]),
    "LayoutKeepingFlatten": (
        without(LayoutKeepingFlatten),
        ["cnn_basic", "cnn_batchnorm", "cnn_padded", "quickstart", "search_pbt"],
    ),
    "BitDropout": (without(BitDropout), ["cnn_deep", "search_pbt"]),
}


def gain(work, on, off):
    """Return the median ratio of the time with a layer off to the time just before, with it on."""

    def seconds(context):
        with context:
            started = time.perf_counter()
            work()
            return time.perf_counter() - started

    seconds(on), seconds(off)  # The first calls prepare kernels, and are given new memory.
    ratios, end = [], time.perf_counter() + SECONDS_FOR_A_CELL
    while len(ratios) < FEWEST_TURNS or time.perf_counter() < end:
        ratios.append(1 / seconds(on) * seconds(off))
    return f"{median(ratios):.2f}"


def training_gain(switch, network, precision):
    name, changes = NETWORKS.get(network, (network, {}))
    few_images = {"data.limit": 1500, "data.test": False}
    spec, _ = load_spec(ROOT / "specs" / f"{name}.yaml", {**changes, **few_images})
    dataset = load_dataset(spec.data)
    factory = TrainerFactory(spec, dataset, summarise(dataset), DistributedContext(CPU), precision)
    trainer = factory.build()
    batch = next(iter(trainer.loader(1, 0)))
    # The learning rate stays at zero, so that the share of zeros in the gradients does not drift.
    return gain(partial(trainer.train_step, batch), *switch(trainer, factory.plan))


@torch.no_grad()
def scoring_gain(layer, model, shape):
    plan = plan_model(model, shape, 10)
    initialise(network := build_network(plan, CPU).eval(), plan, seed=0)
    images = torch.randn(16 if model.backbone else 96, *shape)
    return gain(partial(network, images.to(memory_format=torch.channels_last)), *without(layer)())


@keep_freed_memory()
def main(names, has_bf16):
    print("| Layer | Network | fp32 | bf16 |\n|---|---|---|---|")
    for name in (each for each in LAYERS if each in names):
        switch, networks = LAYERS[name]
        for network in networks:
            fp32, bf16 = training_gain(switch, network, "fp32"), ""
            if has_bf16 and name != "Winograd":
                bf16 = training_gain(switch, network, "bf16")
            print(f"| {name} | `{network}` | {fp32} | {bf16} |", flush=True)
    if "Linear" in names:
        model = ModelSpec(backbone=DINOV2_S.name, pretrained=False, input_size=112)
        print(f"| Linear | DINOv2-S, scoring | {scoring_gain(Linear, model, (3, 112, 112))} | |")
    if "MaxPool" in names:
        model = load_spec(ROOT / "specs" / "cnn.yaml")[0].model
        print(f"| MaxPool | `cnn`, scoring | {scoring_gain(MaxPool, model, (1, 28, 28))} | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*LAYERS, "Linear", "MaxPool"]
    parser.add_argument("--layers", nargs="+", choices=everything, default=everything)
    parser.add_argument("--only-fp32", action="store_true")
    arguments = parser.parse_args()
    main(arguments.layers, fastest_precision(CPU) == "bf16" and not arguments.only_fp32)
