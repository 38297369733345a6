"""A search on Ray Tune, which places the agenda's orders on warm actors and steps them."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.errors import WORKER_DIED, OrchestratorError
from orchestrator.launchers.ray.session import restore_user_home, scratch_folder
from orchestrator.launchers.ray.trainable import TrialActor
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Placement
from orchestrator.search.controller import SearchController
from orchestrator.search.messages import TrialRequest, TrialResult
from orchestrator.search.slots import SlotPool, trials_per_card
from orchestrator.spec.space import planned_trials


def run_search(folder: RunFolder) -> None:
    controller = SearchController(folder, find_slots(folder))
    adapter = _TuneAdapter(controller, folder.manifest().placement)
    if adapter.peek() is None:
        adapter.close()
        return
    # It would warn, for every trial, that Tune's own result files are switched off.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    tune.Tuner(
        TrialActor,
        param_space={"run": str(folder.path)},
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(adapter),
            scheduler=_Scheduler(adapter),
            num_samples=-1,
            max_concurrent_trials=controller.room.slots,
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
    adapter.close()


class _TuneAdapter:
    """The agenda in Tune's terms. It holds back our errors, which Tune would bury in its own."""

    def __init__(self, controller: SearchController, placement: Placement) -> None:
        self.controller, self.placement = controller, placement
        self.fault: OrchestratorError | None = None
        self.upcoming: dict[str, Any] | None = None

    def peek(self) -> dict[str, Any] | None:
        if self.upcoming is None and self.fault is None:
            with self._holding_faults():
                if order := self.controller.next_request():
                    self.upcoming = self._config(order)
        return self.upcoming

    def take(self) -> Any:
        config, self.upcoming = self.peek(), None
        if config:
            return config
        if self.fault or self.controller.is_over:
            return Searcher.FINISHED
        # Tune ends an actor that has no trial, and a new one takes seconds to start.
        return self._config(None) if self.controller.is_between_generations else None

    def receive(self, trial_id: int | None, report: TrialResult | None) -> bool:
        """Whether the actor is to take another step."""
        if trial_id is None or report is None:
            return self.controller.is_between_generations and not self.fault
        with self._holding_faults():
            return self.controller.receive(trial_id, report) and not self.fault
        return False

    def close(self) -> None:
        if self.fault:
            raise self.fault
        if not self.controller.is_over:
            raise RuntimeError("Ray Tune ended with trials left to run; see the run's logs")

    def _config(self, order: TrialRequest | None) -> dict[str, Any]:
        slots = order.slots if order else 1
        if self.placement.trial_workers > 1:
            resources = {"memory": 1.0}  # Ray Train reserves the workers; Tune needs some request.
        elif self.placement.device == "cuda":
            # Rounded down to Ray's precision, or three thirds would not fit.
            resources = {"GPU": int(self.controller.room.share(slots) * 1e4) / 1e4}
        else:
            resources = {"CPU": slots * self.placement.threads}
        text = order and order.model_dump_json()
        return {"trial": order and order.trial, "order": text, "resources": resources}

    @contextmanager
    def _holding_faults(self) -> Iterator[None]:
        try:
            yield
        except OrchestratorError as error:
            self.fault = self.fault or error

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for `Tuner.restore`, which is never called."""
        return {}


class _Searcher(Searcher):
    def __init__(self, adapter: _TuneAdapter) -> None:
        super().__init__(metric="training_iteration", mode="max")
        self.adapter = adapter

    def suggest(self, trial_id: str) -> Any:
        return self.adapter.take()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the agenda."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(FIFOScheduler):
    def __init__(self, adapter: _TuneAdapter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.adapter = adapter

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        report = result["report"] and TrialResult.model_validate_json(result["report"])
        goes_on = self.adapter.receive(trial.config["trial"], report)
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP

    def on_trial_error(self, tune_controller: Any, trial: TuneTrial) -> None:
        self.adapter.receive(trial.config["trial"], TrialResult(outcome="lost", error=WORKER_DIED))


def find_slots(folder: RunFolder) -> SlotPool:
    placement = folder.manifest().placement
    if placement.trial_workers > 1:
        return SlotPool(placement.workers, 1, placement.memory)
    if placement.device == "cpu":
        return SlotPool(
            placement.nodes, math.ceil(placement.workers / placement.nodes), placement.memory
        )
    if planned_trials(folder.spec) <= placement.workers:
        return SlotPool(placement.workers, 1, placement.memory)
    # In a process of its own, which takes its CUDA context with it.
    busy_share, trial_bytes = ray.get(
        ray.remote(num_gpus=1, max_calls=1)(_measure_gpu).remote(folder)
    )
    per_card = trials_per_card(busy_share, trial_bytes, placement.memory, placement.threads)
    return SlotPool(placement.workers, per_card, placement.memory)


def _measure_gpu(folder: RunFolder) -> tuple[float, int]:
    restore_user_home()
    # Imported here, so that Ray's driver never loads PyTorch.
    from orchestrator.search.runner import measure_gpu

    return measure_gpu(folder)
