"""How well a trial's score at a rung foretells its final rank, plain and with averaged weights."""

import numpy as np
import torch
from scipy.stats import spearmanr

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.devices.hardware import fastest_precision
from orchestrator.spec.loading import load_spec
from orchestrator.training.averaged_score import AveragedWeightsScore
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory

EPOCHS, RUNGS = 8, (1, 2, 4)
SWEEPS = {
    "specs/mlp.yaml": ("adamw", np.geomspace(2e-4, 1e-2, 10)),
    "specs/mnist_fast.yaml": ("muon", np.geomspace(1e-3, 5e-2, 10)),
}


def scores(path, optimizer, lr):
    recipe = {"train.optimizer": {"name": optimizer, "lr": lr}, "train.schedule": "cosine"}
    data = {"data.limit": 24_000, "data.validation": 0.25}
    spec, _ = load_spec(path, {**recipe, **data, "train.epochs": EPOCHS, "train.batch_size": 128})
    dataset, cpu = load_dataset(spec.data), torch.device("cpu")
    context, precision = DistributedContext(cpu), fastest_precision(cpu)
    trainer = TrainerFactory(spec, dataset, summarise(dataset), context, precision).build()
    for _ in range(EPOCHS):
        trainer.run_epoch(averaged := AveragedWeightsScore(trainer))
        yield trainer.history.epochs[-1].val_accuracy, averaged.objective()


if __name__ == "__main__":
    for path, (optimizer, lrs) in SWEEPS.items():
        table = np.array([list(scores(path, optimizer, lr)) for lr in lrs])
        for rung in RUNGS:
            plain, averaged = (spearmanr(each, table[:, -1, 0])[0] for each in table[:, rung - 1].T)
            print(
                f"{path} epoch {rung}: rank correlation {plain:.2f} plain, {averaged:.2f} averaged"
            )
