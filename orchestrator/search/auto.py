"""Carries `model: auto` out: it races the candidates, and then trains the winner ever deeper.

Each trial is a plain spec. The next ones follow from the trials on record and the time that is
left, so a resumed run goes on where it was.
"""

import math
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Deadline
from orchestrator.runs.records.search import Candidate, Stage, StageName, Trial
from orchestrator.search import recipes
from orchestrator.search.candidates import (
    BACKBONES,
    PASSES_OF_A_STEP,
    TRIAL_SECONDS,
    WORTHWHILE_EPOCHS,
)
from orchestrator.search.controller import SearchController
from orchestrator.search.executor import SlotPool, TrialRequest
from orchestrator.search.race import Race
from orchestrator.search.recipes import Recipe
from orchestrator.spec.root import RECIPE
from orchestrator.spec.train import METRICS

# Fine-tuning for less than this fraction of an epoch is not worth starting.
_LEAST_EPOCHS = 0.3
# With no more mistakes than this, the validation images could hardly show a gain.
_FEW_MISTAKES = 5
# However wrong the estimates are, a trial of the race leaves this much of the time to the winner.
_KEPT_FOR_THE_WINNER = 0.6
# Divided by the root of the validation images, this is two standard errors of an accuracy of 90%.
_RACE_HANDICAP = 0.6

Planned = tuple[Stage, dict[str, Any]]
"""A trial that is yet to be added, with its values by their dotted paths."""


class AutoController(SearchController):
    """Starts the trials in stages. Those of one stage train side by side if there are slots."""

    def __init__(self, folder: RunFolder, pool: SlotPool) -> None:
        super().__init__(folder, pool, make_pruner=None)
        assert self.manifest.outline.auto
        self.plan, self.data = self.manifest.outline.auto, self.manifest.outline.data
        self.race = Race(self.plan, self.data, self.spec.train.chosen_metric, pool.slots)
        self.deadline = self.manifest.attempts[-1].deadline

    @property
    def is_over(self) -> bool:
        return not self.store.open and not self._next_stage()

    def next_request(self) -> TrialRequest | None:
        while not self.store.open and (planned := self._next_stage()):
            for stage, params in planned:
                number = next(self.unused_ids)
                self._admit(Trial(id=number, status="running", params=params, stage=stage))
        return super().next_request()

    def _wants_more_trials(self) -> bool:
        return False  # Only `next_request` adds any.

    def _deadline_for(self, trial: Trial) -> Deadline | None:
        """A trial leaves time to test itself, or an earlier model if that is slower to test."""
        if not self.deadline:
            return None
        own, *others = (
            self._test_seconds(self.plan.candidates[each.candidate])
            for each in (trial, *self._finalists())
        )
        end = self.deadline.time - max([own, *others]) + own
        fraction = 1 - _KEPT_FOR_THE_WINNER if trial.round else 1
        is_final = self.deadline.is_final and not (trial.round or others)
        return self.deadline.model_copy(
            update={"time": end, "fraction": fraction, "is_final": is_final}
        )

    def _next_stage(self) -> list[Planned]:
        trials = list(self.store.trials.values())
        if self._finalists():
            return self._deeper(trials)
        round = max((each.round for each in trials), default=0) + 1
        if len(entrants := self.race.entrants(trials, round)) > 1:
            return [self._race_trial(index, round) for index in entrants]
        return [
            self._on_all_images(each) for each in self.race.contenders(trials)[: self.pool.slots]
        ]

    def _race_trial(self, index: int, round: int) -> Planned:
        candidate, images = self.plan.candidates[index], self.race.images(index, round)
        if candidate.starts_frozen:
            recipe = recipes.head(candidate, self._last_block_count(candidate), images)
        else:
            recipe = recipes.briefly(candidate, self.data, images)
        return self._planned(index, "race", recipe, round)

    def _on_all_images(self, index: int) -> Planned:
        if not (candidate := self.plan.candidates[index]).starts_frozen:
            return self._all_layers(index)
        return self._planned(
            index, "head", recipes.head(candidate, self._last_block_count(candidate))
        )

    def _deeper(self, trials: Sequence[Trial]) -> list[Planned]:
        """After a head, fine-tune the last blocks and then all layers, for as long as it pays."""
        best = max(self._finalists(), key=self.race.score)
        candidate = self.plan.candidates[index := best.candidate]
        done = {each.stage.name: each for each in trials if each.stage and each.candidate == index}
        if "all layers" in done or not self._can_gain(best):
            return []
        deeper = []
        if "last blocks" not in done and self._epochs_of_last_blocks(candidate) >= _LEAST_EPOCHS:
            deeper.append(self._last_blocks(index))
        if self.deadline:
            has_time = self._epochs_that_fit(candidate) >= WORTHWHILE_EPOCHS / 2
            goes_deeper = has_time and len(deeper) < self.pool.slots
        else:
            gain = self.race.score(best) - self.race.score(done["head"])
            goes_deeper = gain > self.race.standard_error(best)
        return [*deeper, self._all_layers(index)] if goes_deeper else deeper

    def _can_gain(self, best: Trial) -> bool:
        assert best.history.best
        # Every task's main metric is 1 at best, and its shortfall is counted as accuracy's is.
        shortfall = 1 - (best.history.best.value(METRICS[self.data.task][0]) or 0)
        mistakes = round(shortfall * self.plan.validation_images)
        # A spec that states one epoch has had it, as the head takes the first.
        return self.spec.train.epochs > 1 and mistakes > (0 if self.deadline else _FEW_MISTAKES)

    def _last_blocks(self, index: int) -> Planned:
        """They get a few epochs if all layers can follow, and otherwise all the time."""
        candidate = self.plan.candidates[index]
        is_last = self.deadline and self._epochs_that_fit(candidate) < 1.5 * WORTHWHILE_EPOCHS
        epochs = recipes.most_epochs(candidate) if is_last else WORTHWHILE_EPOCHS
        recipe = recipes.last_blocks(candidate, self._last_block_count(candidate), epochs)
        return self._planned(index, "last blocks", recipe)

    def _all_layers(self, index: int) -> Planned:
        candidate = self.plan.candidates[index]
        epochs = max(self._epochs_that_fit(candidate), _LEAST_EPOCHS)
        recipe = recipes.all_layers(
            candidate, self.data, min(epochs, recipes.most_epochs(candidate))
        )
        if self.deadline:
            # The estimate only chooses the recipe. The time limit decides where it ends.
            recipe.params["train.epochs"] = recipes.most_epochs(candidate)
        return self._planned(index, "all layers", recipe)

    def _last_block_count(self, candidate: Candidate) -> int:
        """Take a quarter or half of the blocks. It never changes, as it says what is cached."""
        one_pass = self.data.count("train") * candidate.forward_seconds
        spare = (
            self.plan.seconds - self.plan.race_seconds - one_pass - self._test_seconds(candidate)
        )
        whole_epochs = spare / (PASSES_OF_A_STEP * one_pass)
        if whole_epochs < _LEAST_EPOCHS / 4:
            return 0
        divisor = 2 if whole_epochs >= WORTHWHILE_EPOCHS / 2 else 4
        return BACKBONES[str(candidate.backbone)].blocks // divisor

    def _epochs_of_last_blocks(self, candidate: Candidate) -> float:
        blocks, all_blocks = (
            self._last_block_count(candidate),
            BACKBONES[str(candidate.backbone)].blocks,
        )
        return self._epochs_that_fit(candidate) * all_blocks / blocks if blocks else 0

    def _epochs_that_fit(self, candidate: Candidate) -> float:
        """Estimate for how many epochs all layers could train in the time that is left."""
        if not self.deadline:
            return recipes.usual_epochs(candidate, self.data)
        left = self.deadline.time - time.time() - self._test_seconds(candidate) - 2 * TRIAL_SECONDS
        return left / (PASSES_OF_A_STEP * self.data.count("train") * candidate.forward_seconds)

    def _test_seconds(self, candidate: Candidate) -> float:
        return self.data.count("test") * self.spec.data.test * candidate.scoring_seconds

    def _finalists(self) -> list[Trial]:
        """List the trials after the race that have ended with a model."""
        trials = self.store.trials.values()
        return [each for each in trials if each.status == "finished" and not each.round]

    def _race_handicap(self) -> float:
        """MAE and RMSE are in the targets' own units, and the other metrics have none."""
        scaling, has_unit = self.data.target_scaling, self.spec.train.metric in ("mae", "rmse")
        unit = fmean(scaling.std) if scaling and has_unit else 1
        return _RACE_HANDICAP * unit / math.sqrt(self.plan.validation_images)

    def _planned(self, index: int, name: StageName, recipe: Recipe, round: int = 0) -> Planned:
        """Leave out of a recipe what the spec states, except the epochs of a short trial."""
        params = {
            path: value
            for path, value in recipe.params.items()
            if not (path in RECIPE and self.spec.is_written(path))
            or (path == "train.epochs" and name in ("race", "head"))
        }
        stated, own = self.spec.train.optimizer, recipe.params["train.optimizer"]
        if stated.name.startswith("adam") and own["name"] == "adamw":
            params["train.optimizer"] = own | stated.model_dump(exclude_unset=True)
        candidate = self.plan.candidates[index]
        stage = Stage(
            candidate=index,
            name=name,
            round=round,
            handicap=self._race_handicap() if round else 0,
            shown={"network": candidate.name, "size": candidate.side, "trains": recipe.trains},
        )
        return stage, params
