"""A search on Ray Tune. Tune schedules the trials; the ledger draws and records them."""

import logging
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.errors import WriteError
from orchestrator.execution.ledger import Ledger
from orchestrator.execution.trial import TrialActor
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import History
from orchestrator.spec.tune import Asha

_MOST_EPOCHS = 10**9  # A trial ends itself, as its length may be part of the search.


def run_search(folder: RunFolder, scratch: Path) -> None:
    ledger = Ledger(folder)
    scheduler = make_scheduler(ledger)
    pending = ledger.start_trials()
    if (first := next(pending, None)) is None:
        return
    # A failed trial reports no merit, since a NaN or -inf would upset ASHA's cutoffs.
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"
    # It would warn, for every trial, that Tune's own result files are switched off.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    placement = folder.manifest().attempts[-1].placement
    tune.Tuner(
        tune.with_resources(TrialActor, {"cpu": 1, "gpu": int(placement.device == "cuda")}),
        param_space={"run": str(folder.path)},
        tune_config=tune.TuneConfig(
            search_alg=_LedgerSearcher(chain([first], pending)),
            scheduler=scheduler,
            num_samples=-1,
            max_concurrent_trials=placement.workers,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.config["trial"]),
        ),
        run_config=tune.RunConfig(
            name="search",
            storage_path=str(scratch),
            callbacks=[_Recorder(ledger)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    if ledger.write_error:
        raise WriteError(ledger.write_error)
    if ledger.running or len(ledger.ended) < folder.spec.trials:
        raise RuntimeError(f"Ray Tune ended with trials left to run; see {folder.logs}")


def make_scheduler(ledger: Ledger) -> TrialScheduler:
    """A scheduler that knows the trials that have ended; `Tuner.restore` would forget them."""
    options = ledger.folder.spec.tune and ledger.folder.spec.tune.scheduler
    if not isinstance(options, Asha):
        return FIFOScheduler()
    scheduler: Any = ASHAScheduler(
        metric="merit",
        mode="max",
        max_t=_MOST_EPOCHS,
        grace_period=options.grace_epochs,
        reduction_factor=options.reduction,
    )
    for trial in ledger.ended.values():
        stand_in = SimpleNamespace(trial_id=f"earlier-{trial.id}")
        scheduler.on_trial_add(None, stand_in)
        for epoch in trial.history.epochs:
            result = {"training_iteration": epoch.epoch, "merit": epoch.merit(ledger.metric)}
            scheduler.on_trial_result(None, stand_in, result)
    return scheduler  # type: ignore[no-any-return]


class _NeverSaved:
    """Tune pickles its searcher and callbacks for `Tuner.restore`, which is never called."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _LedgerSearcher(_NeverSaved, Searcher):
    def __init__(self, trial_ids: Iterator[int]) -> None:
        super().__init__(metric="merit", mode="max")
        self.trial_ids = trial_ids

    def suggest(self, trial_id: str) -> Any:
        next_id = next(self.trial_ids, None)
        return Searcher.FINISHED if next_id is None else {"trial": next_id}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Random samples do not depend on results."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Recorder(_NeverSaved, tune.Callback):
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def on_trial_result(
        self, iteration: int, trials: Any, trial: TuneTrial, result: dict[str, Any], **info: Any
    ) -> None:
        if "write_error" in result:
            # No fault of the trial, which stays on record as cut off, for `resume`.
            self.ledger.write_error = result["write_error"]
            return
        # Tune also sets `done` when the scheduler stops a trial.
        was_stopped = result["done"] and result["status"] == "running"
        self.ledger.update(
            trial.config["trial"],
            status="stopped" if was_stopped else result["status"],
            history=History.model_validate_json(result["history"]),
            error=result.get("error"),
        )

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        if trial.config["trial"] in self.ledger.running:
            error = "its worker died, perhaps for lack of memory; see the run's logs"
            self.ledger.update(trial.config["trial"], status="failed", error=error)
