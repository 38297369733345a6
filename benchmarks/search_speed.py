"""Times one search as a whole process: ours, Ray Tune's and Optuna's, in turns.

All sides get the same rates in the same order, the same split and initialisation, and halving after
1 and 2 epochs.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch
from work import ROOT, ours, ratio, rival, write_work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default="cnn_small")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=60_000)
    arguments = parser.parse_args()
    rates = (10 ** np.random.default_rng(0).uniform(-4, -2, arguments.trials)).tolist()
    search = {"train.epochs": 4, "train.batch_size": 64, "train.optimizer.lr": rates[0]}
    search |= {"model.init": "pytorch", "data.limit": arguments.images}
    search["tune"] = {"space": {"train.optimizer.lr": {"grid": rates}}}
    with tempfile.TemporaryDirectory() as name:
        write_work(folder := Path(name), ROOT / "specs" / f"{arguments.spec}.yaml", search)
        sides = {
            "orchestrator": lambda: ours(folder),
            "Ray Tune": lambda: rival("tune_search", 1, folder=folder),
            "Optuna": lambda: rival("optuna_search", folder=folder),
        }
        if torch.cuda.is_available():
            sides["Ray Tune, 4 a GPU"] = lambda: rival("tune_search", 0.25, folder=folder)
        rounds = [{name: run() for name, run in sides.items()} for _ in range(arguments.rounds)]
    own = [each["orchestrator"].seconds for each in rounds]
    for name in sides:
        seconds = [each[name].seconds for each in rounds]
        trials = [each[name].output["trials"] for each in rounds]
        epochs = median(sum(trial["epochs"] for trial in each) for each in trials)
        best = median(max(trial["val_accuracy"] or 0 for trial in each) for each in trials)
        print(
            f"{name:18} {median(seconds):6.1f} s  {ratio(seconds, own)}  "
            f"{epochs:g} epochs  best validation {best:.2%}"
        )


if __name__ == "__main__":
    main()
