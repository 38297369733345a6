"""Decides which trial trains next, and what follows from each epoch. It never blocks."""

import math
from itertools import count

from orchestrator.errors import InputError, RunError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Deadline
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import History
from orchestrator.runs.results import spec_of_trial
from orchestrator.search.executor import RetryPolicy, SlotPool, TrialRequest, TrialResult
from orchestrator.search.groups import TrialGroups
from orchestrator.search.samplers import Sampler
from orchestrator.search.schedulers import (
    AshaScheduler,
    PbtScheduler,
    PrunerFactory,
    saved_epochs,
    stopped_as_behind,
)
from orchestrator.search.store import Budget, TrialStore
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import TrainSpec
from orchestrator.spec.tune import Asha, GroupedAsha, Pbt
from orchestrator.training.plan import (
    images_per_pass,
    least_bytes,
    plan_trainable_model,
    require_fit,
)

_MOST_LOST_WORKERS = 3
# The estimate of a trial's memory is a lower bound.
_MEMORY_MARGIN = 2


class SearchController:
    """Hands out `TrialRequest`s, and records their `TrialResult`s in the run folder.

    It rebuilds its state from that folder, so a resumed search decides as an unbroken one would.
    """

    def __init__(
        self, folder: RunFolder, pool: SlotPool, make_pruner: PrunerFactory | None
    ) -> None:
        self.spec, self.manifest, self.pool = folder.spec, folder.manifest(), pool
        self.store, self.planned = TrialStore(folder), planned_trials(self.spec)
        folder.write_search_state(at_once=min(pool.slots, self.planned), last_slots=None)
        self.folder, self.budget = folder, Budget(folder)
        tune, earlier = self.spec.tune, self.store.trials.values()
        self.sampler = tune and Sampler(self.spec, tune, earlier)
        self.unused_ids = (number for number in count(1) if number not in self.store.trials)
        self.asha: AshaScheduler | None = None
        self.pbt: PbtScheduler | None = None
        self.groups: TrialGroups | None = None
        if tune and make_pruner and isinstance(tune.scheduler, Asha | GroupedAsha):
            self.asha = AshaScheduler(tune.scheduler, self.spec.train, earlier, make_pruner)
            if isinstance(tune.scheduler, GroupedAsha):
                self.groups = TrialGroups(self.spec, self.asha, self.store.trials)
        elif tune and isinstance(tune.scheduler, Pbt):
            self.pbt = PbtScheduler(self.spec, tune, tune.scheduler)
        self.active: dict[int, tuple[TrialRequest, TrainSpec]] = {}
        self.retries = RetryPolicy(_MOST_LOST_WORKERS)
        self.last_slots: int | None = None
        self.paused: set[int] = set()
        """The trials that saved their weights and gave up their worker in this attempt."""

    @property
    def is_over(self) -> bool:
        """Whether every trial has ended, and no other will start."""
        return not self.store.open and not self._wants_more_trials()

    @property
    def is_between_generations(self) -> bool:
        """Whether idle workers will soon be needed again."""
        return bool(self.pbt and self.active and not self._waiting()) and not (
            self._wants_more_trials() or self.store.open <= self.active.keys()
        )

    def next_request(self) -> TrialRequest | None:
        """Return the next trial to train, or None while no trial can start in the free slots."""
        free = self.pool.slots - self._slots_in_use()
        self._settle_paused_trials()
        while free > 0 and not self._waiting() and self._wants_more_trials():
            self._add_trial()
        for trial in self._waiting()[:1]:
            if (slots := min(trial.slots, self.pool.slots_per_device)) <= free:
                return self._request(trial, slots)
        return None

    def receive(self, trial_id: int, result: TrialResult) -> bool:
        """Record an epoch or a failure, and return whether the trial keeps its worker."""
        request, train = self.active[trial_id]
        if result.outcome == "aborted":
            # The trial is not at fault, and stays on record as cut off, for `resume`.
            raise RunError(result.error)
        trial = self.store.trials[trial_id]
        if result.history:
            trial = trial.with_history(result.history)
            trial = trial.model_copy(update={"saved": result.saved or trial.saved})
        if result.outcome == "finished":
            trial = self._after_last_epoch(trial, train)
            self.budget.observe(trial)
        elif result.outcome in ("running", "paused"):
            self.budget.observe(trial)
            trial = self._judged(trial, result, train)
        else:
            trial = self._after_failure(trial, result, request)
        self.store.record(trial)
        if trial.status == "running" and result.outcome == "running":
            return True
        if trial.status == "running" and result.outcome == "paused":
            self.paused.add(trial_id)
        del self.active[trial_id]
        is_ending = not (self.pbt or self._waiting() or self._wants_more_trials())
        if (last_slots := self._slots_in_use() if is_ending else None) != self.last_slots:
            self.folder.write_search_state(last_slots=last_slots)
            self.last_slots = last_slots
        return False

    def _slots_in_use(self) -> int:
        return sum(request.slots for request, _ in self.active.values())

    def _wants_more_trials(self) -> bool:
        started = len(self.store.trials)
        return started < self.planned and not (started and self.budget.is_spent())

    def _waiting(self) -> list[Trial]:
        """List the open trials without a worker, except those that wait for other trials."""
        trials = self.store.open_trials()
        if self.pbt:
            epoch = 0 if self._wants_more_trials() else min(map(saved_epochs, trials), default=0)
            trials = [trial for trial in trials if saved_epochs(trial) == epoch]
        trials = [trial for trial in trials if trial.id not in self.active]
        return self.groups.ready(trials, self._wants_more_trials()) if self.groups else trials

    def _settle_paused_trials(self) -> None:
        if self.budget.is_spent():
            for trial in [self.store.trials[each] for each in self.paused]:
                if not trial.is_own:
                    self.paused.remove(trial.id)
                    self.store.record(self._out_of_budget(trial))
        elif self.pbt and not self.active and not self._wants_more_trials():
            for successor in list(self.pbt.successors(self.store.trials.values())):
                self.paused.discard(successor.id)
                self.store.record(successor)
        if self.groups:
            for trial in self.store.open_trials():
                if trial.id not in self.active and (stopped := self.groups.stopped(trial)):
                    self.paused.discard(trial.id)
                    self.store.record(stopped)

    def _add_trial(self) -> None:
        number, trials = next(self.unused_ids), self.store.trials.values()
        seed = {"seed": self.spec.seed + number - 1}
        member = {"data.fold": number} if self.spec.data.open_folds > 1 else seed
        params = self.sampler.propose(number, trials) if self.sampler else member
        is_own = bool(self.sampler) and number == 1
        self._admit(Trial(id=number, status="running", params=params, is_own=is_own))

    def _admit(self, trial: Trial) -> None:
        """Record a new trial. One that cannot train fails here, without taking a worker."""
        data, placement = self.manifest.outline.data, self.manifest.placement
        try:
            spec = spec_of_trial(self.spec, trial)
            model_plan = plan_trainable_model(spec, data, placement.trial_workers, placement.device)
            images = images_per_pass(spec.train, data.count("train"), placement.trial_workers)
            require_fit(model_plan, images, self.pool.memory)
        except InputError as error:
            self.store.record(trial.model_copy(update={"status": "failed", "error": str(error)}))
            return
        slots = self.pool.slots_for(_MEMORY_MARGIN * least_bytes(model_plan, images))
        sizes = {"parameters": model_plan.parameters, "slots": slots}
        self.store.record(trial.model_copy(update=sizes))

    def _request(self, trial: Trial, slots: int) -> TrialRequest:
        spec, pausing = spec_of_trial(self.spec, trial), self.pbt or self.groups
        request = TrialRequest(
            trial=trial.id,
            spec=spec.to_document(),
            fold=trial.fold,
            start=trial.saved,
            pause_at=pausing.pause_at(trial) if pausing else None,
            rungs=list(self.asha.rungs(spec.train)) if self.asha and trial.fold == 1 else [],
            slots=slots,
            device_fraction=self.pool.fraction(slots),
            attempt=trial.retries,
            deadline=self._deadline_for(trial),
        )
        self.paused.discard(trial.id)
        self.active[trial.id] = request, spec.train
        return request

    def _deadline_for(self, trial: Trial) -> Deadline | None:
        """Under `train.time`, an ensemble's seeds and a population divide the time evenly."""
        deadline = self.manifest.attempts[-1].deadline
        if not deadline or (self.spec.tune and not self.pbt):
            return deadline
        if self.pbt:
            turns = (self.planned - len(self.store.trials) + len(self.store.open)) / self.pool.slots
        else:
            turns = math.ceil(self.planned / self.pool.slots) - (trial.id - 1) // self.pool.slots
        return deadline.model_copy(update={"fraction": 1 / max(turns, 1)})

    def _after_last_epoch(self, trial: Trial, train: TrainSpec) -> Trial:
        """End the trial, or else leave it open to wait for a worker for its next fold."""
        if trial.fold == self.spec.folds_per_trial:
            return trial.model_copy(update={"status": "finished", **self._saving(trial, train)})
        later_folds = [*trial.later_folds, History()]
        return trial.model_copy(update={"later_folds": later_folds, "saved": None})

    def _saving(self, trial: Trial, train: TrainSpec) -> dict[str, int]:
        return {"epochs_saved": self.spec.folds_per_trial * train.epochs - trial.epochs_trained}

    def _judged(self, trial: Trial, result: TrialResult, train: TrainSpec) -> Trial:
        epoch = len(trial.history.epochs)
        if self.asha and result.rung_objective is not None:
            standing = self.asha.rungs(train)[epoch], result.rung_objective
            trial = trial.model_copy(update={"standings": [*trial.standings, standing]})
            if not self.asha.pruner.keeps(trial.id, *standing) and not trial.is_own:
                return stopped_as_behind(trial, train).model_copy(update=self._saving(trial, train))
        return self._out_of_budget(trial) if self.budget.is_spent() and not trial.is_own else trial

    def _out_of_budget(self, trial: Trial) -> Trial:
        reason = f"the search reached its {self.budget.ended_by}"
        return trial.model_copy(update={"status": "stopped", "reason": reason})

    def _after_failure(self, trial: Trial, result: TrialResult, request: TrialRequest) -> Trial:
        """Retry or fail a trial. A lost worker may have lacked memory, so it gets more slots."""
        slots = self.pool.more_than(request.slots)
        is_lost = result.outcome == "lost"
        may_repeat = is_lost and self.retries.allows_retry((trial.id, trial.saved))
        may_grow = (is_lost or result.outcome == "no_memory") and slots > request.slots
        if may_repeat or may_grow:
            return trial.model_copy(update={"slots": slots, "retries": trial.retries + 1})
        error = result.error
        if result.outcome == "no_memory":
            error = "it ran out of memory on a whole device; train.accumulate splits its batch"
        return trial.model_copy(update={"status": "failed", "error": error})
