"""Carries `model: auto` out: it races the candidates, and then trains the winner ever deeper.

Each trial is a plain spec. The next ones follow from the trials on record and the time that is
left, so a resumed run goes on where it was.
"""

import math
import time
from collections.abc import Iterator, Sequence

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Deadline
from orchestrator.runs.records.search import Candidate, Stage, StageName, Trial
from orchestrator.search import recipes
from orchestrator.search.candidates import (
    BACKBONES,
    PASSES_OF_A_STEP,
    RACE_FRACTION,
    TRIAL_SECONDS,
)
from orchestrator.search.controller import SearchController
from orchestrator.search.executor import SlotPool, TrialRequest
from orchestrator.search.recipes import Recipe

_FIRST_ROUND_IMAGES, _FIRST_ROUND_PER_CLASS = 250, 5
_GROWTH = 3
# A network that is trained whole needs more images than a head does to show what it can do.
_IMAGES_FOR_ALL_LAYERS = 4
_LEAST_EPOCHS, _USUAL_EPOCHS, _MOST_EPOCHS = 0.4, 3, 10
_MOST_EPOCHS_FROM_SCRATCH, _IMAGES_FROM_SCRATCH = 30, 400_000
# With no more mistakes than this, the validation images could not show a gain.
_FEW_MISTAKES = 5

Planned = tuple[Stage, Recipe]


class AutoController(SearchController):
    """Starts the trials in stages. Those of one stage train side by side if there are slots."""

    def __init__(self, folder: RunFolder, pool: SlotPool) -> None:
        super().__init__(folder, pool, make_pruner=None)
        assert self.manifest.outline.auto
        self.plan, self.data = self.manifest.outline.auto, self.manifest.outline.data
        self.candidates, self.images = self.plan.candidates, self.data.count("train")
        self.deadline = self.manifest.attempts[-1].deadline

    @property
    def is_over(self) -> bool:
        return not self.store.open and not self._next_stage()

    @property
    def is_between_generations(self) -> bool:
        return bool(self.active and not self._waiting())

    def next_request(self) -> TrialRequest | None:
        while not self.store.open and (planned := self._next_stage()):
            for stage, recipe in planned:
                number = next(self.unused_ids)
                self._admit(Trial(id=number, status="running", params=recipe.params, stage=stage))
        return super().next_request()

    def _wants_more_trials(self) -> bool:
        return False  # Only `next_request` adds any.

    def _deadline_for(self, trial: Trial) -> Deadline | None:
        """A trial leaves time to test itself, or the best one so far if that is slower."""
        if not self.deadline:
            return None
        slowest = max(self._test_seconds(each) for each in (trial, *self._finalists()))
        return self.deadline.model_copy(
            update={"time": self.deadline.time - slowest + self._test_seconds(trial)}
        )

    def _next_stage(self) -> list[Planned]:
        trials = list(self.store.trials.values())
        # A candidate that has failed once, for lack of memory perhaps, is not tried again.
        failed = {_stage(each).candidate for each in trials if each.status == "failed"}
        if self._finalists():
            return list(self._deeper(trials))
        usable = [index for index in range(len(self.candidates)) if index not in failed]
        last_round = max((_stage(each).round for each in trials), default=0)
        raced = [each for each in trials if _stage(each).round and _stage(each).candidate in usable]
        latest = max((_stage(each).round for each in raced), default=0)
        survivors = self._survivors([each for each in raced if _stage(each).round == latest])
        contenders = survivors or usable
        if len(entrants := self._entrants(contenders, last_round + 1)) > 1:
            return [self._race_trial(index, last_round + 1) for index in entrants]
        return [self._first_final(index) for index in contenders[: self.pool.slots]]

    def _survivors(self, trials: Sequence[Trial]) -> list[int]:
        """Keep the better half of a round, less those that are clearly behind, with the best first.

        A small round is noisy, so the others must beat the usual winner by a standard error.
        """
        if not trials:
            return []
        noise = min(map(self._standard_error, trials))
        favourite = min(_stage(each).candidate for each in trials)
        scores = {
            (index := _stage(each).candidate): self._score(each) - noise * (index != favourite)
            for each in trials
        }
        ranked = sorted(scores, key=lambda index: (-scores[index], index))
        close = [index for index in ranked if scores[index] > scores[ranked[0]] - noise]
        return close[: max(2, len(ranked) // 2)] or ranked[:1]

    def _entrants(self, contenders: Sequence[int], round: int) -> list[int]:
        """Admit as many to a round as the race's part of the time allows."""
        if round > 1 and self._round_images(round - 1) >= self.images:
            return []
        spent = sum(self._race_seconds(_stage(each)) for each in self.store.trials.values())
        left, admitted = RACE_FRACTION * self.plan.seconds * self.pool.slots - spent, list[int]()
        for index in contenders:
            seconds = self._race_seconds(self._race_trial(index, round)[0])
            if seconds <= left or not admitted:
                admitted.append(index)
                left -= seconds
        return admitted

    def _race_trial(self, index: int, round: int) -> Planned:
        candidate, images = self.candidates[index], self._race_images(index, round)
        if candidate.starts_frozen:
            recipe = recipes.head(candidate, self._cached_blocks(candidate), images)
        else:
            recipe = recipes.briefly(candidate, self.data, images)
        return self._planned(index, "race", recipe, round)

    def _round_images(self, round: int) -> int:
        first = max(_FIRST_ROUND_IMAGES, _FIRST_ROUND_PER_CLASS * len(self.data.classes))
        return int(first * _GROWTH ** (round - 1))

    def _race_images(self, index: int, round: int) -> int:
        candidate, images = self.candidates[index], self._round_images(round)
        if candidate.starts_frozen:
            return min(images, self.images)
        images *= _IMAGES_FOR_ALL_LAYERS
        if not candidate.backbone:
            # It gets as much time as the pretrained networks, in which it sees far more images.
            slowest = max(each.forward_seconds for each in self.candidates[:2])
            images = int(images * slowest / candidate.forward_seconds / _IMAGES_FOR_ALL_LAYERS)
        return max(min(images, self._usual_epochs(candidate) * self.images), 1)

    def _race_seconds(self, stage: Stage) -> float:
        """Estimate the time that is lost on a trial of the race."""
        if not stage.round:
            return 0
        candidate, validation = self.candidates[stage.candidate], self.plan.validation_images
        passes = self._race_images(stage.candidate, stage.round)
        if not candidate.starts_frozen:
            passes = PASSES_OF_A_STEP * (passes + validation)
        elif stage.candidate == 0:
            passes = 0  # The likely winner will need these features anyway.
        elif stage.round == 1:
            passes += validation
        return TRIAL_SECONDS + passes * candidate.forward_seconds

    def _first_final(self, index: int) -> Planned:
        candidate = self.candidates[index]
        if candidate.starts_frozen:
            return self._planned(
                index, "head", recipes.head(candidate, self._cached_blocks(candidate))
            )
        epochs = max(self._epochs_that_fit(candidate, 1), _LEAST_EPOCHS)
        return self._planned(index, "all layers", self._all_layers(candidate, epochs))

    def _deeper(self, trials: Sequence[Trial]) -> Iterator[Planned]:
        """After a head, fine-tune the last blocks, and then all layers, for as long as it pays."""
        best = max(self._finalists(), key=self._score)
        index = _stage(best).candidate
        candidate = self.candidates[index]
        done = {_stage(each).name: each for each in trials if _stage(each).candidate == index}
        assert best.history.best
        mistakes = (1 - best.history.best.val_accuracy) * self.plan.validation_images
        if "all layers" in done or mistakes < (0.5 if self.deadline else _FEW_MISTAKES + 0.5):
            return
        blocks = self._cached_blocks(candidate)
        if blocks and "last blocks" not in done:
            epochs = self._epochs_that_fit(candidate, blocks / _blocks(candidate))
            if epochs >= _LEAST_EPOCHS:
                whole = self._epochs_that_fit(candidate, 1) - _USUAL_EPOCHS * blocks / _blocks(
                    candidate
                )
                most = _USUAL_EPOCHS if whole >= _USUAL_EPOCHS else _MOST_EPOCHS
                most = most if self.deadline else _USUAL_EPOCHS
                yield self._planned(
                    index, "last blocks", recipes.last_blocks(candidate, blocks, most)
                )
                if self.pool.slots == 1 or not self.deadline:
                    return
        elif not self.deadline:
            gain = self._score(best) - self._score(done["head"])
            if gain <= self._standard_error(best):
                return
        if (epochs := self._epochs_that_fit(candidate, 1)) >= _USUAL_EPOCHS / 2:
            yield self._planned(index, "all layers", self._all_layers(candidate, epochs))

    def _all_layers(self, candidate: Candidate, epochs: float) -> Recipe:
        most = _MOST_EPOCHS if candidate.backbone else _MOST_EPOCHS_FROM_SCRATCH
        recipe = recipes.all_layers(candidate, self.data, min(epochs, most))
        if self.deadline:
            # The estimate only chooses the recipe. The time limit decides where it ends.
            recipe.params["train.epochs"] = most
        return recipe

    def _cached_blocks(self, candidate: Candidate) -> int:
        """Decide how many blocks may be fine-tuned. It is fixed, since it says what is cached."""
        frozen = self.images * candidate.forward_seconds + self._test_seconds(candidate)
        spare = (1 - RACE_FRACTION) * self.plan.seconds - frozen
        epochs = spare / (PASSES_OF_A_STEP * self.images * candidate.forward_seconds)
        if epochs < _LEAST_EPOCHS / 4:
            return 0
        return _blocks(candidate) // (2 if epochs >= _USUAL_EPOCHS / 2 else 4)

    def _epochs_that_fit(self, candidate: Candidate, fraction_trained: float) -> float:
        if not self.deadline:
            return self._usual_epochs(candidate)
        left = self.deadline.time - time.time() - self._test_seconds(candidate) - 2 * TRIAL_SECONDS
        passes = PASSES_OF_A_STEP * fraction_trained * self.images
        return left / (passes * candidate.forward_seconds)

    def _usual_epochs(self, candidate: Candidate) -> int:
        if candidate.backbone:
            return min(max(round(10_000 / self.images), _USUAL_EPOCHS), _MOST_EPOCHS)
        return min(max(round(_IMAGES_FROM_SCRATCH / self.images), 5), _MOST_EPOCHS_FROM_SCRATCH)

    def _test_seconds(self, of: Trial | Candidate) -> float:
        candidate = of if isinstance(of, Candidate) else self.candidates[_stage(of).candidate]
        return self.data.count("test") * self.spec.data.test * candidate.scoring_seconds

    def _finalists(self) -> list[Trial]:
        """List the trials after the race that have ended with a model."""
        trials = self.store.trials.values()
        return [each for each in trials if each.status == "finished" and not _stage(each).round]

    def _score(self, trial: Trial) -> float:
        assert trial.history.best
        return trial.history.best.objective(self.spec.train.metric)

    def _standard_error(self, trial: Trial) -> float:
        score = abs(self._score(trial))
        spread = score if self.spec.train.metric == "loss" else math.sqrt(score * (1 - score))
        return spread / math.sqrt(self.plan.validation_images)

    def _planned(self, index: int, name: StageName, recipe: Recipe, round: int = 0) -> Planned:
        candidate = self.candidates[index]
        shown = {"network": candidate.name, "size": candidate.side, "trains": recipe.trains}
        return Stage(candidate=index, name=name, round=round, shown=shown), recipe


def _stage(trial: Trial) -> Stage:
    assert trial.stage
    return trial.stage


def _blocks(candidate: Candidate) -> int:
    return BACKBONES[str(candidate.backbone)].blocks
