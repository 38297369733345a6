"""Declares the top level of a spec, and converts it from and to plain data."""

from copy import deepcopy
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, ValidationError, model_validator

from orchestrator.spec.base import Count, Section, SpecProblemsError, Text, Whole, option, problem
from orchestrator.spec.data import DataSpec, TaskChoice
from orchestrator.spec.loggers import TrackerList
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.paths import assign, evaluate_variable, find_variables, variable_name
from orchestrator.spec.train import ResourcesSpec, TrainSpec
from orchestrator.spec.tune import GroupedAsha, Pbt, TuneSpec

# Trials must share one validation split, or their scores would not compare.
VARIABLE_PARTS = ("model", "train", "data.augment", "data.scaling")
# These decide which other options exist.
VARIANTS = ("train.optimizer", "train.optimizer.name", "train.schedule", "train.schedule.name")
# `model: auto` chooses those of these that the spec leaves open.
RECIPE = (
    *(f"train.{key}" for key in ("epochs", "batch_size", "optimizer", "schedule", "layer_decay")),
    "train.label_smoothing",
    "data.augment",
)


class EpochOverride(Section):
    """Sets new values from one epoch on."""

    epoch: Count = Field(description="The first epoch that trains with these values.")
    set: dict[str, Any] = Field(min_length=1, description="Values by path, as for --set.")


class Spec(Section):
    """Describes an experiment on images: its task, its data, its model and its training."""

    name: Text = option("run", "Defaults to the file's name.", max_length=100)
    seed: Whole = 0
    vars: dict[str, Any] = option({}, "Values to use as $name or 2 * $name.")
    task: TaskChoice = option("auto", "auto is multiclass, unless the labels are sets of tags.")
    data: DataSpec
    model: ModelSpec
    train: TrainSpec = TrainSpec()
    changes: list[EpochOverride] = option([], "Values that change during training.")
    resources: ResourcesSpec = ResourcesSpec()
    tune: TuneSpec | None = option(None, "With this section, the spec is a search.")
    ensemble: Annotated[Count, Field(le=100)] = option(
        1, "Average this many seeds, folds, or best trials of a search."
    )
    repeats: Annotated[Count, Field(le=100)] = option(
        1, "Train this many runs, with the seeds from `seed` upwards."
    )
    published: float | None = option(None, "A test score to compare with, such as 0.991.")
    loggers: TrackerList = option([], "Experiment trackers to send the run to.")
    _uses: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _searches_set_their_own_changes(self) -> Self:
        if self.tune and self.changes:
            raise problem("cannot be part of a search; scheduler: pbt finds them", "changes")
        return self

    @model_validator(mode="after")
    def _auto_searches_by_itself(self) -> Self:
        for key in ("tune", "changes", "ensemble") if self.model.auto else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise problem("cannot go with model: auto; add it to that run's best.yaml", key)
        return self

    @model_validator(mode="after")
    def _folds_suit_the_run(self) -> Self:
        if (folds := self.data.open_folds) == 1:
            return self
        if self.ensemble not in (1, folds):
            raise problem(f"under data.folds it has each fold's model; write {folds}", "ensemble")
        if self.tune and isinstance(self.tune.scheduler, Pbt | GroupedAsha):
            raise problem("a search over data.folds needs the scheduler asha or none", "tune")
        if self.tune and self.train.time:
            raise problem("a search over data.folds takes tune.time, and no train.time", "tune")
        return self

    @property
    def folds_per_trial(self) -> int:
        """Counts the folds that judge each trial of a search."""
        return self.data.open_folds if self.tune else 1

    @property
    def is_ensemble_of_folds(self) -> bool:
        """Says whether the run's model has one network for each fold."""
        return self.ensemble > 1 and self.data.open_folds > 1

    @property
    def winners(self) -> int:
        """Counts the trials whose weights make up the run's model."""
        return 1 if self.folds_per_trial > 1 else self.ensemble

    def variations(self) -> list[dict[str, int]]:
        """Returns the overrides of each run that `repeats` and `data.folds` ask for.

        A search and an ensemble go through the folds within one run.
        """
        seeds: list[dict[str, int]] = [{}]
        if self.repeats > 1:
            # The members of an ensemble take the seeds that follow their run's.
            firsts = range(self.seed, self.seed + self.repeats * self.ensemble, self.ensemble)
            seeds = [{"seed": seed} for seed in firsts]
        if self.data.open_folds == 1 or self.tune or self.ensemble > 1:
            return seeds
        folds = range(1, self.data.open_folds + 1)
        return [{**seed, "data.fold": fold} for seed in seeds for fold in folds]

    @property
    def is_search(self) -> bool:
        """Says whether the run chooses among different specs, and writes the best as best.yaml."""
        return self.tune is not None or self.model.auto

    @property
    def has_trials(self) -> bool:
        """Says whether the run trains several models, as a search or an ensemble does."""
        return self.is_search or self.ensemble > 1

    def is_open(self, path: str) -> bool:
        """Says whether a default may be put at a path: no value, variable or search decides it."""
        deciding = (*self._uses, *(key for key in VARIANTS if self._is_searched(key)))
        parents = tuple(each.removesuffix(".name") for each in deciding)
        return not (self.is_written(path) or is_within(path, parents))

    def is_written(self, path: str) -> bool:
        """Says whether a value was given, as opposed to being a default."""
        section: Any = self
        for key in path.split("."):
            if key not in section.model_fields_set:
                return False
            section = getattr(section, key)
        return True

    @property
    def used_vars(self) -> set[str]:
        """Names the variables that the spec or its search space uses."""
        in_space = find_variables(self.tune.model_dump()["space"], "") if self.tune else ()
        return {variable_name(use) for _, use in (*self._uses.items(), *in_space)}

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Spec":
        """Validates plain data, with its variables replaced by their values."""
        uses = {
            path: use
            for section in ("model", "train", "data")
            for path, use in find_variables(document.get(section), section)
            if is_within(path, VARIABLE_PARTS)
        }
        variables = document.get("vars", {})
        resolved = deepcopy(document) if uses else document
        for path, use in uses.items() if isinstance(variables, dict) else ():
            assign(resolved, path, evaluate_variable(use, variables, path))
        try:
            spec = cls.model_validate(resolved)
        except ValidationError as error:
            raise SpecProblemsError.from_pydantic(error, resolved) from None
        spec._uses = uses
        return spec

    def to_document(self) -> dict[str, Any]:
        """Returns plain data with the defaults filled in, so later ones cannot change a run.

        Only the values that `model: auto` is to choose are left out.
        """
        document = self.model_dump(
            exclude={key for key in ("vars", "changes", "loggers") if not getattr(self, key)}
        )
        for key in {path.split(".")[1] for path in VARIANTS if self._is_searched(path)}:
            # Each variant that the search tries must get its own defaults.
            variant = getattr(self.train, key)
            written = variant.model_dump(exclude_unset=True)
            document["train"][key] = {"name": variant.name, **written}
        if self.model.auto:
            document["model"] = "auto"
            document["train"]["optimizer"] = self.train.optimizer.model_dump(exclude_unset=True)
            for section, key in (path.split(".") for path in RECIPE if not self.is_written(path)):
                del document[section][key]
        for path, use in self._uses.items():
            if isinstance(self.vars[variable_name(use)], dict | None):
                assign(document, path, None)  # It stands for all the options, not the main one.
            assign(document, path, use)
        return document

    def _is_searched(self, path: str) -> bool:
        return self.tune is not None and (path in self.tune.space or path in self._uses)


def is_within(path: str, parts: tuple[str, ...]) -> bool:
    """Says whether a dotted path is one of `parts`, or lies inside one."""
    return f"{path}.".startswith(tuple(f"{part}." for part in parts))
