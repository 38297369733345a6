"""Ray Tune as its PyTorch guide shows it: a function, a core or a share of a GPU a trial, ASHA."""

import json
import sys
import tempfile
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from torch_parts import DEVICE, accuracies, read_work


def train(config):
    for accuracy in accuracies(config["work"], config["lr"]):
        tune.report({"accuracy": accuracy})


if __name__ == "__main__":
    work, gpu_share = read_work(sys.argv[1]), float(sys.argv[2]) if DEVICE == "cuda" else 0
    ray.init(
        include_dashboard=False,
        runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}},
    )
    scheduler = ASHAScheduler(max_t=work["epochs"], grace_period=1, reduction_factor=2)
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            tune.with_resources(train, {"cpu": 1, "gpu": gpu_share}),
            param_space={"work": work, "lr": tune.grid_search(work["rates"])},
            tune_config=tune.TuneConfig(metric="accuracy", mode="max", scheduler=scheduler),
            run_config=tune.RunConfig(storage_path=storage),
        ).fit()
    trials = [
        {"epochs": each.metrics["training_iteration"], "val_accuracy": each.metrics["accuracy"]}
        for each in results
    ]
    print(json.dumps({"trials": trials}))
