"""Runs a search on Ray Tune.

Our `SearchController` says which trial trains next and whether it goes on. Tune places each trial
on a warm actor, steps it, and reports a dead actor. Tune's ASHA compares the trials at a rung.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.errors import WORKER_DIED, OrchestratorError
from orchestrator.launchers.ray.head_storage import reachable
from orchestrator.launchers.ray.runtime import restore_user_home, scratch_folder
from orchestrator.launchers.ray.trainable import TrialActor
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Placement
from orchestrator.search.auto import AutoController
from orchestrator.search.controller import SearchController
from orchestrator.search.executor import SlotPool, TrialRequest, TrialResult, trials_per_gpu
from orchestrator.search.schedulers import Pruner
from orchestrator.spec.space import planned_trials


def run_search(folder: RunFolder) -> None:
    """Train a run's trials until its controller has none left."""
    pool, is_auto = _find_slots(folder), folder.spec.model.auto
    controller = (
        AutoController(folder, pool) if is_auto else SearchController(folder, pool, TuneAsha)
    )
    adapter = _TuneAdapter(controller, folder.manifest().placement)
    if adapter.peek() is None:
        return adapter.close()
    # It would warn, for every trial, that Tune's own result files are switched off.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    tune.Tuner(
        TrialActor,
        param_space={"run": str(folder.path)},
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(adapter),
            scheduler=_Scheduler(adapter),
            num_samples=-1,
            max_concurrent_trials=controller.pool.slots,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="search",
            storage_path=str(scratch_folder()),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    return adapter.close()


class TuneAsha(Pruner):
    """Lets Tune's `ASHAScheduler` compare the trials at each rung."""

    def __init__(self, grace_epochs: int, reduction: float) -> None:
        self.scheduler: Any = ASHAScheduler(
            time_attr="rung",
            metric="objective",
            mode="max",
            max_t=10**12,  # A trial ends itself.
            grace_period=grace_epochs,
            reduction_factor=reduction,
            stop_last_trials=False,
        )

    def keeps(self, trial_id: int, rung: float, objective: float) -> bool:
        trial = SimpleNamespace(trial_id=trial_id)
        self.scheduler.on_trial_add(None, trial)
        # This is a little past the rung, which Tune works out with other rounding.
        result = {"rung": rung * (1 + 1e-9), "objective": objective}
        return bool(self.scheduler.on_trial_result(None, trial, result) != TrialScheduler.STOP)


class _TuneAdapter:
    """Puts the controller in Tune's terms, and defers our errors, which Tune would bury."""

    def __init__(self, controller: SearchController, placement: Placement) -> None:
        self.controller, self.placement = controller, placement
        self.error: OrchestratorError | None = None
        self.upcoming: dict[str, Any] | None = None

    def peek(self) -> dict[str, Any] | None:
        if self.upcoming is None and self.error is None:
            with self._deferring_errors():
                if request := self.controller.next_request():
                    self.upcoming = self._config(request)
        return self.upcoming

    def take(self) -> Any:
        config, self.upcoming = self.peek(), None
        if config:
            return config
        if self.error or self.controller.is_over:
            return Searcher.FINISHED
        # Tune ends an actor that has no trial, and a new one takes seconds to start.
        return self._config(None) if self.controller.is_between_generations else None

    def receive(self, trial_id: int | None, result: TrialResult | None) -> bool:
        """Pass a result on, and return whether the actor is to take another step."""
        if trial_id is None or result is None:
            return self.controller.is_between_generations and not self.error
        with self._deferring_errors():
            return self.controller.receive(trial_id, result) and not self.error
        return False

    def close(self) -> None:
        if self.error:
            raise self.error
        if not self.controller.is_over:
            raise RuntimeError("Ray Tune ended with trials left to run; see the run's logs")

    def _config(self, request: TrialRequest | None) -> dict[str, Any]:
        slots = request.slots if request else 1
        if self.placement.trial_workers > 1:
            resources = {"memory": 1.0}  # Ray Train reserves the workers; Tune needs some request.
        elif self.placement.device == "cuda":
            # It is rounded down to Ray's precision, or three thirds would not fit.
            resources = {"GPU": int(self.controller.pool.fraction(slots) * 1e4) / 1e4}
        else:
            resources = {"CPU": slots * self.placement.threads}
        text = request and request.model_dump_json()
        return {"trial": request and request.trial, "request": text, "resources": resources}

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except OrchestratorError as error:
            self.error = self.error or error

    def __getstate__(self) -> dict[str, Any]:
        """Save nothing. Tune pickles its searcher for `Tuner.restore`, which we never call."""
        return {}


class _Searcher(Searcher):
    def __init__(self, adapter: _TuneAdapter) -> None:
        super().__init__(metric="training_iteration", mode="max")
        self.adapter = adapter

    def suggest(self, trial_id: str) -> Any:
        return self.adapter.take()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, as `_Scheduler` has already told the controller."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(FIFOScheduler):
    def __init__(self, adapter: _TuneAdapter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.adapter = adapter

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        ours = result["result"] and TrialResult.model_validate_json(result["result"])
        continues = self.adapter.receive(trial.config["trial"], ours)
        return TrialScheduler.CONTINUE if continues else TrialScheduler.STOP

    def on_trial_error(self, tune_controller: Any, trial: TuneTrial) -> None:
        self.adapter.receive(trial.config["trial"], TrialResult(outcome="lost", error=WORKER_DIED))


def _find_slots(folder: RunFolder) -> SlotPool:
    placement = folder.manifest().placement
    if placement.trial_workers == 1 and placement.device == "cpu":
        per_node = math.ceil(placement.workers / placement.nodes)
        return SlotPool(placement.nodes, per_node, placement.memory)
    has_enough_gpus = folder.spec.model.auto or planned_trials(folder.spec) <= placement.workers
    if placement.trial_workers > 1 or has_enough_gpus:
        return SlotPool(placement.workers, 1, placement.memory)
    # The measurement gets a process of its own, which takes its CUDA context with it.
    measure = ray.remote(num_gpus=1, max_calls=1)(_measure_gpu)
    busy_fraction, trial_bytes = ray.get(measure.remote(folder))
    per_gpu = trials_per_gpu(busy_fraction, trial_bytes, placement.memory, placement.threads)
    return SlotPool(placement.workers, per_gpu, placement.memory)


def _measure_gpu(folder: RunFolder) -> tuple[float, int]:
    restore_user_home()
    from orchestrator.search.runner import measure_gpu  # Ray's driver starts without PyTorch.

    return measure_gpu(reachable(folder))
