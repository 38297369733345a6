"""Optuna as its PyTorch example shows it: one trial at a time on every core, with a pruner."""

import json
import sys

import optuna
from torch_parts import accuracies, read_work

if __name__ == "__main__":
    work = read_work(sys.argv[1])

    def objective(trial):
        lr = trial.suggest_float("lr", 1e-6, 1, log=True)
        for epoch, accuracy in enumerate(accuracies(work, lr), start=1):
            trial.report(accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return accuracy

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for rate in work["rates"]:
        study.enqueue_trial({"lr": rate})
    study.optimize(objective, n_trials=len(work["rates"]))
    scores = [list(trial.intermediate_values.values()) for trial in study.trials]
    print(json.dumps({"trials": [{"epochs": len(s), "val_accuracy": max(s)} for s in scores]}))
