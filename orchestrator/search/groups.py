"""Makes a search's first trials wait for each other at ASHA's first rung.

ASHA alone lets a trial pass if it beats the few before it. So early trials run to their end for
lack of rivals, and more of them the faster the searcher improves.
"""

from collections.abc import Mapping

from orchestrator.runs.records.search import Trial
from orchestrator.runs.results import spec_of_trial
from orchestrator.search.schedulers import AshaScheduler, saved_epochs, stopped_as_behind
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials

# Trial 1 is never stopped, and ASHA has enough rivals for the trials after these.
_GROUPS = range(2, 10), range(10, 18)
# A short search has few later trials to make up for a first rung that misled.
_SHORT_SEARCH, _PLACES_IN_A_SHORT_SEARCH = 24, 3


class TrialGroups:
    """Lets only the best of each group go on. It decides from the records in `trials` alone."""

    def __init__(self, spec: Spec, asha: AshaScheduler, trials: Mapping[int, Trial]) -> None:
        self.spec, self.asha, self.trials = spec, asha, trials
        is_short = planned_trials(spec) <= _SHORT_SEARCH
        self.places = max(spec.ensemble, _PLACES_IN_A_SHORT_SEARCH if is_short else 1)

    def pause_at(self, trial: Trial) -> int | None:
        """Return the epoch at which a trial has yet to wait for its group, if there is one."""
        epoch = self._waiting_epoch(trial)
        return epoch if epoch and saved_epochs(trial) < epoch else None

    def stopped(self, trial: Trial) -> Trial | None:
        """Return the last record of a paused trial, once others have taken its group's places."""
        if not (self._is_paused(trial) and self._is_outranked(trial)):
            return None
        return stopped_as_behind(trial, spec_of_trial(self.spec, trial).train)

    def ready(self, idle: list[Trial], more_will_start: bool) -> list[Trial]:
        """List those of the idle trials that may train, with the paused ones last.

        When no new trial could use a free worker, the leaders so far do not wait for their group.
        """
        paused = [trial for trial in idle if self._is_paused(trial)]
        return [trial for trial in idle if trial not in paused] + [
            trial
            for trial in paused
            if not self._is_outranked(trial)
            and (not more_will_start or self._has_all_rivals(trial))
        ]

    def _waiting_epoch(self, trial: Trial) -> int | None:
        """Find the first rung after a backbone's head-only epochs, in which trials are alike."""
        if not _group_of(trial):
            return None
        spec = spec_of_trial(self.spec, trial)
        later = (epoch for epoch in self.asha.rungs(spec.train) if epoch > spec.model.head_epochs)
        return min(later, default=None)

    def _is_paused(self, trial: Trial) -> bool:
        epochs = len(trial.history.epochs)
        return saved_epochs(trial) == epochs > 0 and epochs == self._waiting_epoch(trial)

    def _has_all_rivals(self, paused: Trial) -> bool:
        """Say whether every trial of its group has ended, or has come as far as it has."""
        rung, members = paused.standings[-1][0], self._members(paused)
        return len(members) == len(_group_of(paused)) and all(
            each.status != "running" or any(at >= rung for at, _ in each.standings)
            for each in members
        )

    def _is_outranked(self, paused: Trial) -> bool:
        """Trials that tie all go on, as they do in ASHA."""
        rung, objective = paused.standings[-1]
        rivals = (dict(each.standings) for each in self._members(paused) if each.status != "failed")
        return sum(each.get(rung, objective) > objective for each in rivals) >= self.places

    def _members(self, trial: Trial) -> list[Trial]:
        return [self.trials[each] for each in _group_of(trial) if each in self.trials]


def _group_of(trial: Trial) -> range:
    return next((group for group in _GROUPS if trial.id in group), range(0))
