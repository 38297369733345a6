"""A search on Ray Tune, which places the agenda's orders on warm actors and steps them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.errors import WORKER_DIED, OrchestratorError
from orchestrator.execution.search.actor import TrialActor
from orchestrator.execution.search.agenda import Agenda
from orchestrator.execution.search.messages import Order, Report
from orchestrator.execution.search.packing import find_room
from orchestrator.execution.session import scratch_folder
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Placement


def run_search(folder: RunFolder) -> None:
    agenda = Agenda(folder, find_room(folder))
    desk = _Desk(agenda, folder.manifest().placement)
    if desk.peek() is None:
        desk.close()
        return
    # It would warn, for every trial, that Tune's own result files are switched off.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    tune.Tuner(
        TrialActor,
        param_space={"run": str(folder.path)},
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(desk),
            scheduler=_Scheduler(desk),
            num_samples=-1,
            max_concurrent_trials=agenda.room.slots,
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
    desk.close()


class _Desk:
    """The agenda in Tune's terms. It holds back our errors, which Tune would bury in its own."""

    def __init__(self, agenda: Agenda, placement: Placement) -> None:
        self.agenda, self.placement = agenda, placement
        self.fault: OrchestratorError | None = None
        self.upcoming: dict[str, Any] | None = None

    def peek(self) -> dict[str, Any] | None:
        if self.upcoming is None and self.fault is None:
            with self._holding_faults():
                if order := self.agenda.next_order():
                    self.upcoming = self._config(order)
        return self.upcoming

    def take(self) -> Any:
        config, self.upcoming = self.peek(), None
        if config:
            return config
        if self.fault or self.agenda.is_over:
            return Searcher.FINISHED
        # Tune ends an actor that has no trial, and a new one takes seconds to start.
        return self._config(None) if self.agenda.is_between_generations else None

    def receive(self, trial_id: int | None, report: Report | None) -> bool:
        """Whether the actor is to take another step."""
        if trial_id is None or report is None:
            return self.agenda.is_between_generations and not self.fault
        with self._holding_faults():
            return self.agenda.receive(trial_id, report) and not self.fault
        return False

    def close(self) -> None:
        if self.fault:
            raise self.fault
        if not self.agenda.is_over:
            raise RuntimeError("Ray Tune ended with trials left to run; see the run's logs")

    def _config(self, order: Order | None) -> dict[str, Any]:
        slots = order.slots if order else 1
        if self.placement.trial_workers > 1:
            resources = {"memory": 1.0}  # Ray Train reserves the workers; Tune needs some request.
        elif self.placement.device == "cuda":
            # Rounded down to Ray's precision, or three thirds would not fit.
            resources = {"GPU": int(self.agenda.room.share(slots) * 1e4) / 1e4}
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
    def __init__(self, desk: _Desk) -> None:
        super().__init__(metric="training_iteration", mode="max")
        self.desk = desk

    def suggest(self, trial_id: str) -> Any:
        return self.desk.take()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the agenda."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(FIFOScheduler):
    def __init__(self, desk: _Desk) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.desk = desk

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        report = result["report"] and Report.model_validate_json(result["report"])
        goes_on = self.desk.receive(trial.config["trial"], report)
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP

    def on_trial_error(self, tune_controller: Any, trial: TuneTrial) -> None:
        self.desk.receive(trial.config["trial"], Report(outcome="lost", error=WORKER_DIED))
