"""Compares the default initialisation with PyTorch's, by the validation accuracy of short runs."""

import argparse
import tempfile
from statistics import mean

from training_speed import NETWORKS
from work import PLAIN_RECIPE, ROOT

import orchestrator

SHALLOW = ["cnn_small", "cnn", "cnn_deep", "lenet", "strided", "mlp", "mlp_sigmoid"]
SHORT_RUN = {"data.limit": 12_000, "train.epochs": 2, "train.batch_size": 128}


def accuracy(network, settings):
    spec, changes = NETWORKS.get(network, (network, {}))
    overrides = {**PLAIN_RECIPE, **changes, **SHORT_RUN, "data.validation": 0.25, **settings}
    with tempfile.TemporaryDirectory() as out:
        run = orchestrator.submit(ROOT / "specs" / f"{spec}.yaml", overrides=overrides, out=out)
    return run.result.validation.accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=SHALLOW)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    # The default was developed with seeds 0 and 1.
    seeds = range(2, 2 + arguments.seeds)
    for network in arguments.networks:
        auto, pytorch = (
            mean(accuracy(network, {"model.init": init, "seed": seed}) for seed in seeds)
            for init in ("auto", "pytorch")
        )
        print(f"{network}: {auto:.1%} by default, {pytorch:.1%} with PyTorch's", flush=True)
