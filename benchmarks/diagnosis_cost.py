"""Measures the fraction of training time that goes to the diagnosis, in healthy and in slow runs.

The monitor's own calls are timed, since the difference between two whole runs is mostly noise.
"""

import tempfile
import time
from pathlib import Path

import orchestrator
from orchestrator.training.diagnosis.monitor import Monitor

SPECS = Path(__file__).parents[1] / "specs"
spent = []


def timed(method):
    def wrapper(*arguments, **options):
        started = time.perf_counter()
        result = method(*arguments, **options)
        spent.append(time.perf_counter() - started)
        return result

    return wrapper


def main():
    for name in ("on_metrics", "on_validation_end", "on_epoch_end"):
        setattr(Monitor, name, timed(getattr(Monitor, name)))
    for name in ("mlp", "cnn", "mnist_fast"):
        for pace, changes in {"healthy": {}, "too slow": {"train.optimizer.lr": 1e-9}}.items():
            spent.clear()
            overrides = {"train.epochs": 1, "data.test": False, **changes}
            with tempfile.TemporaryDirectory() as out:
                run = orchestrator.submit(SPECS / f"{name}.yaml", overrides=overrides, out=out)
            print(f"{name:12} {pace:10} {sum(spent) / run.result.history[0].seconds:.2%}")


if __name__ == "__main__":
    main()
