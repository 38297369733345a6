"""Counts the epochs that a search needs to reach a target, against Ray Tune's random ASHA.

Every side uses our trainer, starts from the spec's own values, and trains one trial at a time in
this process. A space's target is the 95th percentile of random trials that run to their end.
"""

import argparse
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from statistics import geometric_mean, mean
from types import SimpleNamespace

import numpy as np
import torch
from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.errors import CannotLearnError
from orchestrator.launchers.placement import choose_placement, local_machine
from orchestrator.launchers.ray.tune import TuneAsha
from orchestrator.runs.folder import RunFolder
from orchestrator.search.controller import SearchController
from orchestrator.search.executor import SlotPool
from orchestrator.search.runner import TrialRunner
from orchestrator.spec.loading import load_spec
from orchestrator.spec.space import trial_spec
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory
from orchestrator.training.plan import plan_run
from orchestrator.workflows.attempts import start_run

SPACES = Path(__file__).with_name("search_spaces")
CONTEXT = DistributedContext(torch.device("cpu"))
RANDOM_TRIALS, QUANTILE, MOST_EPOCHS = 100, 0.95, 300
OUR_SIDES = {
    "defaults": {},
    "gp, grouped_asha": {"tune.searcher": "gp", "tune.scheduler": "grouped_asha"},
}
# Tune's PyTorch guide halves at each rung, and the class's own default keeps a quarter.
TUNE_REDUCTIONS = {"Tune, reduction 2": 2, "Tune, reduction 4": 4}


class Problem:
    """One space with one seed, which decides the samples and every trial's first weights."""

    def __init__(self, file, seed, overrides):
        self.file, self.overrides = file, {**overrides, "seed": seed}
        self.spec = load_spec(file, self.overrides)[0]
        self.dataset = load_dataset(self.spec.data)
        self.data, self.trained = summarise(self.dataset), {}

    def accuracies(self, sample):
        """Yield a trial's validation accuracy by epoch. Tune's sides share what they trained."""
        if repr(sample) not in self.trained:
            spec = trial_spec(self.spec, sample)
            factory = TrainerFactory(spec, self.dataset, self.data, CONTEXT, "fp32")
            self.trained[repr(sample)] = factory.build()
        trainer = self.trained[repr(sample)]
        with suppress(CannotLearnError):
            for index in range(self.spec.train.epochs):
                if index == len(trainer.history.epochs):
                    trainer.run_epoch()
                yield trainer.history.epochs[index].val_accuracy
            return
        del self.trained[repr(sample)]
        yield 0.0

    def draw(self, random):
        return {path: each.draw(random) for path, each in self.spec.tune.space.items()}

    def tune(self, reduction, trials):
        """Yield the accuracy of each epoch that Tune's scheduler lets a trial train."""
        options = {"grace_period": 1, "reduction_factor": reduction}
        asha = ASHAScheduler(metric="score", mode="max", max_t=self.spec.train.epochs, **options)
        for number in range(1, trials + 1):
            # These are the draws of our own random searcher, so every side begins alike.
            sample = self.draw(Random(f"{self.spec.seed}/{number}")) if number > 1 else {}
            asha.on_trial_add(None, trial := SimpleNamespace(trial_id=number))
            for epoch, accuracy in enumerate(self.accuracies(sample), 1):
                yield accuracy
                result = {"training_iteration": epoch, "score": accuracy}
                if asha.on_trial_result(None, trial, result) == TrialScheduler.STOP:
                    break

    def ours(self, changes, trials):
        """Yield the accuracy of each epoch that our controller asks for."""
        spec = load_spec(self.file, {**self.overrides, **changes, "tune.trials": trials})[0]
        plan = plan_run(spec, self.dataset)
        placement = choose_placement(spec, plan.data, local_machine("cpu"))
        with tempfile.TemporaryDirectory() as name:
            folder = RunFolder.create(Path(name, "run"), "run")
            start_run(folder, spec, plan, placement.model_copy(update={"threads": 1, "workers": 1}))
            controller = SearchController(folder, SlotPool(1, 1, placement.memory), TuneAsha)
            with closing(TrialRunner(folder, CONTEXT)) as runner:
                while request := controller.next_request():
                    goes_on = True
                    while goes_on:
                        result = runner.step(request)
                        goes_on = controller.receive(request.trial, result)
                        has_failed = result.outcome == "failed"
                        yield 0.0 if has_failed else result.history.epochs[-1].val_accuracy

    def search(self, side, trials):
        if side in OUR_SIDES:
            return self.ours(OUR_SIDES[side], trials)
        return self.tune(TUNE_REDUCTIONS[side], trials)

    def epochs_to(self, target, side):
        """Count the epochs up to the first that reaches the target, or up to the limit."""
        with closing(self.search(side, trials=MOST_EPOCHS)) as accuracies:
            for epochs, accuracy in enumerate(accuracies, 1):
                if accuracy >= target or epochs == MOST_EPOCHS:
                    # Trial 1 runs to its end, even if it has reached the target before.
                    return max(epochs, self.spec.train.epochs)
        raise AssertionError("every trial trains an epoch")


def find_target(problems):
    """Train random trials to their end, spread evenly over the seeds."""
    random = Random("target")
    finals = [
        max(problem.accuracies(problem.draw(random)))
        for problem in problems
        for _ in range(RANDOM_TRIALS // len(problems))
    ]
    start = mean(max(problem.accuracies({})) for problem in problems)
    target, beaten = np.quantile(finals, QUANTILE), np.mean(np.less(finals, start))
    print(f"  target {target:.2%}; the start, {start:.2%}, beats {beaten:.0%} of random trials")
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", nargs="*", type=Path, default=sorted(SPACES.glob("*.yaml")))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--sides", nargs="+", default=[*OUR_SIDES, *TUNE_REDUCTIONS])
    parser.add_argument("--trials", type=int, help="Compare the winners of so many trials instead.")
    parser.add_argument("--target", type=float, help="One space's target, from an earlier run.")
    parser.add_argument("--fashion-path", help="A folder that has Fashion-MNIST's files already.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    counts = {side: [] for side in arguments.sides}
    for file in arguments.spaces:
        print(file.stem)
        is_fashion = load_spec(file)[0].data.source == "fashion_mnist"
        overrides = {"data.path": arguments.fashion_path} if is_fashion else {}
        problems = [Problem(file, seed, overrides) for seed in arguments.seeds]
        target = None if arguments.trials else arguments.target or find_target(problems)
        for side in arguments.sides:
            if arguments.trials:
                runs = [list(problem.search(side, arguments.trials)) for problem in problems]
                epochs = list(map(len, runs))
                winners = " ".join(f"{max(run):.2%}" for run in runs)
                detail = f"winner {mean(map(max, runs)):.2%} ({winners})"
            else:
                epochs = [problem.epochs_to(target, side) for problem in problems]
                detail = f"{epochs}, {epochs.count(MOST_EPOCHS)} at the limit"
            counts[side] += epochs
            print(f"  {side:18} {geometric_mean(epochs):5.1f} epochs  {detail}", flush=True)
    for side, epochs in counts.items():
        print(f"{side:20} {geometric_mean(epochs):5.1f} epochs, {mean(epochs):5.1f} on average")


if __name__ == "__main__":
    main()
