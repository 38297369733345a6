"""Races the candidates of `model: auto` on growing subsets, and drops the weak ones early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.search import AutoPlan, Trial
from orchestrator.search.candidates import PASSES_OF_A_STEP, TRIAL_SECONDS
from orchestrator.search.recipes import usual_epochs
from orchestrator.spec.train import Metric

_FIRST_ROUND_IMAGES, _FIRST_ROUND_PER_CLASS = 250, 5
_GROWTH = 3
# A network that is trained whole needs more images than a head does to show what it can do.
_MORE_FOR_ALL_LAYERS = 4


@dataclass(frozen=True)
class Race:
    """Decides who enters each round. A candidate is named by its index in the plan."""

    plan: AutoPlan
    data: DataSummary
    metric: Metric
    slots: int
    """How many trials train at once."""

    def contenders(self, trials: Sequence[Trial]) -> list[int]:
        """List the candidates that may still win, with the best first.

        One that has failed, for lack of memory perhaps, is out.
        """
        failed = {each.candidate for each in trials if each.status == "failed"}
        raced = [each for each in trials if each.round and each.candidate not in failed]
        if not raced:
            return [index for index in range(len(self.plan.candidates)) if index not in failed]
        latest = max(each.round for each in raced)
        return self._survivors([each for each in raced if each.round == latest])

    def entrants(self, trials: Sequence[Trial], round: int) -> list[int]:
        """Admit the contenders that the race's part of the time allows, and always the first."""
        if round > 1 and self._round_images(round - 1) >= self.data.count("train"):
            return []
        spent = sum(self._seconds(each.candidate, each.round) for each in trials if each.round)
        left, admitted = self.plan.race_seconds * self.slots - spent, list[int]()
        for index in self.contenders(trials):
            if (seconds := self._seconds(index, round)) <= left or not admitted:
                admitted.append(index)
                left -= seconds
        return admitted

    def images(self, index: int, round: int) -> int:
        """Return how many images a candidate trains on in a round."""
        candidate, images = self.plan.candidates[index], self._round_images(round)
        if candidate.starts_frozen:
            return min(images, self.data.count("train"))
        if candidate.backbone:
            images *= _MORE_FOR_ALL_LAYERS
        else:
            # A network from scratch gets as many steps as a pretrained one could in that time.
            slowest = max(each.forward_seconds for each in self.plan.candidates[:2])
            images = math.ceil(images * slowest / candidate.forward_seconds)
        return min(images, usual_epochs(candidate, self.data) * self.data.count("train"))

    def score(self, trial: Trial) -> float:
        """Return a trial's best validation score, signed so that more is better."""
        assert trial.history.best
        return trial.history.best.objective(self.metric)

    def standard_error(self, trial: Trial) -> float:
        """Return roughly how far that score would vary with other validation images."""
        assert trial.history.best
        if (recorded := trial.history.best.val_standard_error) is not None:
            return recorded
        score = abs(self.score(trial))
        spread = score if self.metric == "loss" else math.sqrt(score * (1 - score))
        return spread / math.sqrt(self.plan.validation_images)

    def _survivors(self, trials: Sequence[Trial]) -> list[int]:
        """Keep the better half of a round, less those that are clearly behind.

        A small round is noisy, so the others must beat the usual winner by two standard errors.
        """
        noise = 2 * min(map(self.standard_error, trials))
        usual_winner = min(each.candidate for each in trials)
        scores = {
            each.candidate: self.score(each) - noise * (each.candidate != usual_winner)
            for each in trials
        }
        best, *others = sorted(scores, key=lambda index: (-scores[index], index))
        close = [index for index in others if scores[index] > scores[best] - noise]
        return [best, *close][: max(2, len(scores) // 2)]

    def _round_images(self, round: int) -> int:
        first = max(_FIRST_ROUND_IMAGES, _FIRST_ROUND_PER_CLASS * len(self.data.classes))
        return int(first * _GROWTH ** (round - 1))

    def _seconds(self, index: int, round: int) -> float:
        """Estimate the time that a trial of the race takes away from the winner's training."""
        candidate, passes = self.plan.candidates[index], self.images(index, round)
        if not candidate.starts_frozen:
            passes = PASSES_OF_A_STEP * (passes + self.plan.validation_images)
        elif index == 0:
            passes = 0  # The likely winner will need these features anyway.
        elif round == 1:
            passes += self.plan.validation_images
        return TRIAL_SECONDS + passes * candidate.forward_seconds
