"""Trial schedulers: ASHA stops weak trials early, and PBT replaces them by copies of good ones."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from random import Random
from typing import Any, Protocol

from orchestrator.runs.records.search import PbtStage, Trial
from orchestrator.spec.root import Spec
from orchestrator.spec.train import TrainSpec
from orchestrator.spec.tune import Asha, Choice, Distribution, GroupedAsha, Integer, Pbt, TuneSpec

_GENERATIONS = 5
_RESAMPLE_CHANCE = 0.25
_FACTORS = (0.8, 1.25)


class Pruner(Protocol):
    """Compares the trials that reach a rung. `launchers.ray.tune` adapts Tune's ASHA to this."""

    def keeps(self, trial_id: int, rung: float, objective: float) -> bool:
        """Record a trial's objective at a rung, and return whether the trial may go on."""


PrunerFactory = Callable[[int, float], Pruner]
"""Makes a pruner from the epochs before the first rung, and the reduction factor."""


class AshaScheduler:
    """Says after which epochs a trial is judged, and holds the pruner that judges it."""

    def __init__(
        self,
        options: Asha | GroupedAsha,
        train: TrainSpec,
        earlier: Iterable[Trial],
        make_pruner: PrunerFactory,
    ) -> None:
        self.epochs, self.reduction = train.epochs, options.reduction
        self.grace = options.first_rung(train.epochs)
        self.pruner = make_pruner(self.grace, self.reduction)
        # A resumed search replays its records, as `Tuner.restore` would forget the rungs.
        for trial in earlier:
            for rung, objective in trial.standings:
                self.pruner.keeps(trial.id, rung, objective)

    def rungs(self, train: TrainSpec) -> dict[int, float]:
        """Map each epoch after which a trial is judged to its rung, counted in the spec's epochs.

        Trials of other lengths meet where their lr has decayed alike, and never in warm-up.
        """
        rungs, rung = {}, float(self.grace)
        while rung < self.epochs:
            epoch = math.ceil(rung * train.epochs / self.epochs)
            if train.schedule.warmup * train.epochs <= epoch < train.epochs:
                rungs[epoch] = rung
            rung *= self.reduction
        return rungs


class PbtScheduler:
    """Population-based training: the worst trials take the weights of the best, and vary them.

    Tune's own PBT draws from an unseeded generator, forgets its state in a kill, and cannot copy
    the checkpoint of a trial that is a Ray Train run. Here generations wait for each other, which
    makes the outcome depend on the seed alone.
    """

    def __init__(self, spec: Spec, tune: TuneSpec, options: Pbt) -> None:
        self.seed, self.metric, self.space = spec.seed, spec.train.chosen_metric, tune.space
        self.quantile, interval = options.quantile, options.interval
        automatic = max(1, spec.train.epochs // _GENERATIONS)
        self.interval = automatic if interval == "auto" else interval

    def pause_at(self, trial: Trial) -> int:
        """Return the epoch that ends the trial's next generation."""
        return saved_epochs(trial) + self.interval

    def successors(self, trials: Collection[Trial]) -> Iterator[Trial]:
        """Between two generations, yield the new record of each trial that is replaced."""
        running = [trial for trial in trials if trial.status == "running"]
        epoch = min(map(saved_epochs, running), default=0)
        is_settled = any(trial.lineage and trial.lineage[-1].epoch > epoch for trial in trials)
        if not epoch or is_settled or any(saved_epochs(trial) != epoch for trial in running):
            return
        running.sort(key=lambda trial: trial.history.epochs[epoch - 1].rank(self.metric))
        count = min(math.ceil(len(running) * self.quantile), len(running) // 2)
        for loser in (trial for trial in running[:count] if not trial.is_own):
            random = Random(f"{self.seed}/{epoch}/{loser.id}")
            parent = random.choice(running[-count:])
            params = {
                path: _varied(each, parent.params[path], random)
                for path, each in self.space.items()
            }
            ancestry = parent.lineage or [PbtStage(epoch=1, trial=parent.id, params=parent.params)]
            lineage = [*ancestry, PbtStage(epoch=epoch + 1, trial=loser.id, params=params)]
            inherited = {"history": parent.history, "saved": parent.saved}
            yield loser.model_copy(update={**inherited, "params": params, "lineage": lineage})


def stopped_as_behind(trial: Trial, train: TrainSpec) -> Trial:
    """Return the record of a trial that has lost the comparison at its latest epoch."""
    epoch = len(trial.history.epochs)
    reason, saved = f"behind the others after epoch {epoch}", train.epochs - epoch
    return trial.model_copy(update={"status": "stopped", "reason": reason, "epochs_saved": saved})


def saved_epochs(trial: Trial) -> int:
    """Return the epochs that the trial's checkpoint has trained, or 0 without one."""
    return trial.saved.epoch if trial.saved else 0


def _varied(distribution: Distribution, value: Any, random: Random) -> Any:
    if random.random() < _RESAMPLE_CHANCE or not distribution.holds(value):
        return distribution.draw(random)
    values = distribution.values
    if isinstance(distribution, Choice):
        neighbour = values.index(value) + random.choice((-1, 1))
        return values[min(max(neighbour, 0), len(values) - 1)]
    varied = min(max(value * random.choice(_FACTORS), values[0]), values[1])
    return round(varied) if isinstance(distribution, Integer) else varied
