"""Tells what a run has in common with another: its spec, or its validation images."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.paired import Observation
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Result, ValidationMistakes
from orchestrator.runs.records.training import Scores
from orchestrator.spec.data import DATA_PATHS
from orchestrator.storage.files import read_record
from orchestrator.storage.locations import locate

# A run and its repeat may differ in these. Files may move, so they count by their content.
_VARIED: dict[str, Any] = {
    **dict.fromkeys(("seed", "repeats", "loggers", "resources"), True),
    "data": {"fold", "leave_out", *DATA_PATHS},
    "train": {"accumulate"},
}
_DECIDING_THE_FOLDS = {"folds", "split_seed", "limit", "test_share", "group_column", "near_copies"}


@dataclass(frozen=True)
class ComparedRun:
    """A run's folder and its result."""

    folder: RunFolder
    result: Result

    @cached_property
    def data(self) -> DataSummary:
        """The summary of the data that it was trained on."""
        return self.folder.manifest().outline.data

    @cached_property
    def experiment(self) -> str:
        """What this run has in common with those that repeat it with other seeds or folds."""
        spec = self.folder.spec
        plain = spec.model_copy(update={"model": self.folder.relative(spec.model)})
        file = locate(spec.model.module_file) if spec.model.module else None
        code = file.read_bytes() if file and file.exists() else None
        list_used = PurePath(spec.data.leave_out or "").name, sum(self.data.left_out.values())
        extensions = self.folder.manifest().schedules[1:]
        values = plain.model_dump(exclude=_VARIED)
        return repr((values, self.data.digest, list_used, code, extensions))

    def observation(self, split: Hashable) -> Observation:
        """Describes the run's model for a paired test. An equal `split` means the same images."""
        assert self.result.validation
        record = read_record(self.folder.mistakes_file, ValidationMistakes)
        mistakes = record.positions if record and self.result.status == "finished" else None
        return self._observed(self.result.validation, split, mistakes)

    def fold_observations(self) -> list[Observation]:
        """Describes each fold that a finished run with `data.folds` was validated on."""
        spec = self.folder.spec
        folds = spec.data.model_dump_json(include=_DECIDING_THE_FOLDS), spec.model.from_run
        division = self.data.source_digest or self.data.digest, folds
        if spec.data.fold:
            return [self.observation((division, spec.data.fold))]
        trials = self.folder.trials(self.result.members or [self.result.best_trial or 1])
        return [
            self._observed(
                history.validation, (division, trial.params.get("data.fold", fold)), None
            )
            for trial in trials
            for fold, history in enumerate(trial.histories[: len(trial.fold_scores)], start=1)
            if history.validation
        ]

    def _observed(self, scores: Scores, split: Hashable, mistakes: list[int] | None) -> Observation:
        images = split, scores.count  # A run may score only a part of its split.
        return Observation(
            scores, self.folder.spec.seed, images, self.data.count("train"), mistakes
        )


def has_same_validation_images(first: ComparedRun, second: ComparedRun) -> bool | None:
    """Tells whether two runs have the same images and split, or gives None if that is unknown."""
    if first.folder.spec.is_ensemble_of_folds != second.folder.spec.is_ensemble_of_folds:
        return False  # One is scored on all folds.
    ours, theirs = first.data, second.data
    specs = first.folder.spec.data, second.folder.spec.data
    is_built_in = ours.source == theirs.source and all(
        each.is_built_in and not each.path for each in specs
    )
    has_same_files = ours.source_digest and ours.source_digest == theirs.source_digest
    if not (is_built_in or has_same_files or ours.digest == theirs.digest):
        return False
    if (ours.left_out or theirs.left_out) and ours.held_out_digest and theirs.held_out_digest:
        return ours.held_out_digest == theirs.held_out_digest
    if ours.split_digest and theirs.split_digest:
        return ours.split_digest == theirs.split_digest
    # Runs of earlier releases have no digest of their split, so the settings must tell.
    if ours.class_counts != theirs.class_counts:
        return False
    if len({(each.split_seed, each.limit) for each in specs}) > 1:
        return False
    # With equal counts, those releases split built-in data as this one does. Copies may differ.
    return True if specs[0].is_built_in or ours.split_digest == theirs.split_digest else None
