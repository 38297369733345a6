"""Decides which trial trains next, and what follows from each epoch. It waits for nothing."""

import time
from datetime import datetime
from itertools import count

from orchestrator.errors import InputError, RunError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import as_objective
from orchestrator.runs.results import spec_of_trial
from orchestrator.search.messages import TrialRequest, TrialResult
from orchestrator.search.samplers import Sampler
from orchestrator.search.schedulers import AshaScheduler, PbtScheduler, saved_epochs
from orchestrator.search.slots import SlotPool
from orchestrator.search.store import TrialStore
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import TrainSpec
from orchestrator.spec.tune import Asha, Pbt
from orchestrator.training.plan import (
    images_per_pass,
    least_bytes,
    plan_trainable_model,
    require_fit,
)

_MOST_DEATHS = 3
# The estimate of a trial's memory is a lower bound.
_MEMORY_MARGIN = 2
_SECONDS_BETWEEN_RECORDS = 1


class SearchController:
    def __init__(self, folder: RunFolder, room: SlotPool) -> None:
        self.spec, self.manifest, self.room = folder.spec, folder.manifest(), room
        self.store, self.planned = TrialStore(folder), planned_trials(self.spec)
        folder.write_search_state(at_once=min(room.slots, self.planned), last_slots=None)
        self.folder, self.budget = folder, Budget(folder)
        tune, earlier = self.spec.tune, self.store.trials.values()
        self.sampler = tune and Sampler(self.spec, tune, earlier)
        self.unused_ids = (number for number in count(1) if number not in self.store.trials)
        self.halving: AshaScheduler | None = None
        self.population: PbtScheduler | None = None
        if tune and isinstance(tune.scheduler, Asha):
            self.halving = AshaScheduler(tune.scheduler, self.spec.train, earlier)
        elif tune and isinstance(tune.scheduler, Pbt):
            self.population = PbtScheduler(self.spec, tune, tune.scheduler)
        self.training: dict[int, tuple[TrialRequest, TrainSpec]] = {}
        self.last_slots: int | None = None
        self.paused: set[int] = set()
        """Trials whose weights on disk are known to be those of their record."""

    @property
    def is_over(self) -> bool:
        return not self.store.open and not self._wants_more_trials()

    @property
    def is_between_generations(self) -> bool:
        """Whether idle workers will soon be needed again."""
        return bool(self.population and self.training and not self._waiting()) and not (
            self._wants_more_trials() or self.store.open <= self.training.keys()
        )

    def next_request(self) -> TrialRequest | None:
        """None while there is no room, or no trial that could start."""
        free = self.room.slots - self._slots_in_use()
        self._settle_paused_trials()
        while free > 0 and not self._waiting() and self._wants_more_trials():
            self._add_trial()
        for trial in self._waiting()[:1]:
            if (slots := min(trial.slots, self.room.slots_per_device)) <= free:
                return self._order(trial, slots)
        return None

    def receive(self, trial_id: int, report: TrialResult) -> bool:
        """Records an epoch or a failure, and returns whether the trial keeps its worker."""
        order, train = self.training[trial_id]
        if report.outcome == "aborted":
            # No fault of the trial, which stays on record as cut off, for `resume`.
            raise RunError(report.error)
        trial = self.store.trials[trial_id]
        if report.history:
            news = {"history": report.history, "saved": report.saved or trial.saved}
            trial = trial.model_copy(update=news)
        if report.outcome in ("going", "paused", "finished"):
            self.budget.observe(trial)
            trial = self._judged(trial, report, train)
        else:
            trial = self._after_failure(trial, report, order)
        self.store.record(trial)
        if trial.status == "running" and report.outcome == "going":
            return True
        if trial.status == "running" and report.outcome == "paused":
            self.paused.add(trial_id)
        del self.training[trial_id]
        is_ending = not (self.population or self._waiting() or self._wants_more_trials())
        if (last_slots := self._slots_in_use() if is_ending else None) != self.last_slots:
            self.folder.write_search_state(last_slots=last_slots)
            self.last_slots = last_slots
        return False

    def _slots_in_use(self) -> int:
        return sum(order.slots for order, _ in self.training.values())

    def _wants_more_trials(self) -> bool:
        started = len(self.store.trials)
        return started < self.planned and not (started and self.budget.is_spent())

    def _waiting(self) -> list[Trial]:
        """Open trials without a worker, but for those that are a generation ahead."""
        trials = self.store.open_trials()
        if self.population:
            epoch = 0 if self._wants_more_trials() else min(map(saved_epochs, trials), default=0)
            trials = [trial for trial in trials if saved_epochs(trial) == epoch]
        return [trial for trial in trials if trial.id not in self.training]

    def _settle_paused_trials(self) -> None:
        if self.budget.is_spent():
            for trial in [self.store.trials[each] for each in self.paused]:
                if not trial.is_own:
                    self.paused.remove(trial.id)
                    self.store.record(self._out_of_budget(trial))
        elif self.population and not self.training and not self._wants_more_trials():
            for successor in list(self.population.successors(self.store.trials.values())):
                self.paused.discard(successor.id)
                self.store.record(successor)

    def _add_trial(self) -> None:
        """A sample that cannot train fails without a worker."""
        number, trials = next(self.unused_ids), self.store.trials.values()
        seed = {"seed": self.spec.seed + number - 1}
        params = self.sampler.propose(number, trials) if self.sampler else seed
        is_own = bool(self.sampler) and number == 1
        trial = Trial(id=number, status="running", params=params, is_own=is_own)
        data, placement = self.manifest.outline.data, self.manifest.placement
        try:
            spec = spec_of_trial(self.spec, trial)
            model_plan = plan_trainable_model(spec, data, placement.trial_workers, placement.device)
            images = images_per_pass(spec.train, data.count("train"), placement.trial_workers)
            require_fit(model_plan, images, self.room.memory)
        except InputError as error:
            self.store.record(trial.model_copy(update={"status": "failed", "error": str(error)}))
            return
        slots = self.room.slots_for(_MEMORY_MARGIN * least_bytes(model_plan, images))
        sizes = {"parameters": model_plan.parameters, "slots": slots}
        self.store.record(trial.model_copy(update=sizes))

    def _order(self, trial: Trial, slots: int) -> TrialRequest:
        spec = spec_of_trial(self.spec, trial)
        order = TrialRequest(
            trial=trial.id,
            spec=spec.to_document(),
            start=trial.saved,
            pause_at=self.population.pause_at(trial) if self.population else None,
            rungs=list(self.halving.rungs(spec.train)) if self.halving else [],
            slots=slots,
            device_share=self.room.share(slots),
            attempt=trial.retries,
        )
        self.paused.discard(trial.id)
        self.training[trial.id] = order, spec.train
        return order

    def _judged(self, trial: Trial, report: TrialResult, train: TrainSpec) -> Trial:
        epoch = len(trial.history.epochs)
        saved = {"epochs_saved": train.epochs - epoch}
        if report.outcome == "finished":
            return trial.model_copy(update={"status": "finished", **saved})
        if self.halving and report.outlook is not None:
            standing = self.halving.rungs(train)[epoch], report.outlook
            trial = trial.model_copy(update={"standings": [*trial.standings, standing]})
            if not self.halving.passes(trial.id, *standing) and not trial.is_own:
                reason = f"behind the others after epoch {epoch}"
                return trial.model_copy(update={"status": "stopped", "reason": reason, **saved})
        return self._out_of_budget(trial) if self.budget.is_spent() and not trial.is_own else trial

    def _out_of_budget(self, trial: Trial) -> Trial:
        reason = f"the search reached its {self.budget.ended_by}"
        return trial.model_copy(update={"status": "stopped", "reason": reason})

    def _after_failure(self, trial: Trial, report: TrialResult, order: TrialRequest) -> Trial:
        """A worker that dies may have been killed for its memory, so it gets more room too."""
        slots = self.room.more_than(order.slots)
        may_do_better = {
            "no_memory": slots > order.slots,
            "lost": slots > order.slots or trial.retries + 1 < _MOST_DEATHS,
        }
        if may_do_better.get(report.outcome):
            return trial.model_copy(update={"slots": slots, "retries": trial.retries + 1})
        error = report.error
        if report.outcome == "no_memory":
            error = "it ran out of memory on a whole device; train.accumulate splits its batch"
        return trial.model_copy(update={"status": "failed", "error": error})


class Budget:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.tune = folder, folder.spec.tune
        state, started = folder.search_state(), folder.manifest().attempts[-1].started
        waited = (datetime.now().astimezone() - started).total_seconds()
        self.origin = time.monotonic() - waited - state.seconds
        self.ended_by = state.ended_by
        self._record()

    def is_spent(self) -> bool:
        seconds = time.monotonic() - self.origin
        if not self.ended_by and self.tune and self.tune.time and seconds >= self.tune.time:
            self.ended_by = "time"
            self._record()
        elif seconds > self.recorded + _SECONDS_BETWEEN_RECORDS:
            self._record()
        return self.ended_by is not None

    def observe(self, trial: Trial) -> None:
        metric, best = self.folder.spec.train.metric, trial.history.best
        if not (self.tune and self.tune.target and best) or self.ended_by == "target":
            return
        if best.objective(metric) >= as_objective(self.tune.target, metric):
            self.ended_by = "target"
            self._record()

    def _record(self) -> None:
        self.recorded = time.monotonic() - self.origin
        self.folder.write_search_state(seconds=self.recorded, ended_by=self.ended_by)
