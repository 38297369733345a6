"""Derives and checks the variations of a spec: a search's trials, and `changes` by epoch."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import combinations
from random import Random
from typing import Any

from orchestrator.errors import InputError, SpecError
from orchestrator.spec.base import SpecProblemsError
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.paths import assign, look_up
from orchestrator.spec.root import VARIABLE_PARTS, VARIANTS, Spec, is_within
from orchestrator.spec.train import LOWER_IS_BETTER
from orchestrator.spec.tune import MAX_TRIALS, Choice, Pbt, Range, TuneSpec

Sample = dict[str, Any]

_TRIALS, _TRIALS_FOR_A_TARGET, _POPULATION = 16, 100, 8
_CHANGEABLE = (
    "the optimizer's numbers (SGD's momentum staying above 0), train.batch_size, "
    "train.label_smoothing, train.clip_norm, dropout rates and data.augment"
)
_SHARED = ("metric", "precision", "time", "operating_point")
_SEARCHABLE = (
    "a search can vary only vars, model, train (not its metric, precision, time or "
    "operating_point), data.augment and data.scaling"
)


def trial_spec(spec: Spec, sample: Mapping[str, Any]) -> Spec:
    """Returns the plain spec that one sample of the search stands for."""
    document = spec.to_document()
    del document["tune"], document["ensemble"]
    if spec.model.auto:
        # Its trials bring a whole model and recipe, and share the time among them.
        for path, value in {"train.time": None, **sample}.items():
            assign(document, path, value)
        return Spec.from_document(document)
    # Variants go first and are filled in again, as they decide which options exist.
    first = [path for path in sample if path in VARIANTS or is_within(path, ("vars",))]
    for path in sorted(first, key=len):
        assign(document, path, sample[path], must_exist=True)
    if first:
        with suppress(InputError):
            document = Spec.from_document(document).to_document()
    for path in (path for path in sample if path not in first):
        assign(document, path, sample[path], must_exist=True)
    plain = Spec.from_document(document)
    # A choice of network may leave a variable without a use.
    used = {name: value for name, value in plain.vars.items() if name in plain.used_vars}
    return plain.model_copy(update={"vars": used})


def spec_at(spec: Spec, epoch: int) -> Spec:
    """Returns the spec with the values that hold in one epoch."""
    for change in sorted(spec.changes, key=lambda change: change.epoch):
        if change.epoch <= epoch:
            spec = trial_spec(spec, change.set)
    return spec


def own_sample(spec: Spec, tune: TuneSpec) -> Sample:
    """Returns the spec's own values of the searched paths, spelt as the space spells them."""
    sample, own = {}, trial_spec(spec, {})
    document = {**own.to_document(), "vars": spec.vars}

    def is_own(path: str, option: Any) -> bool:
        if is_within(path, ("vars",)):
            return bool(option == look_up(document, path))
        with suppress(InputError):
            return trial_spec(spec, {path: option}).model_dump() == own.model_dump()
        return False

    for path, distribution in tune.space.items():
        options = distribution.values if isinstance(distribution, Choice) else []
        is_bare = not any(isinstance(option, dict) for option in options)
        with suppress(SpecError):  # The search's optimizers may have options that its own lacks.
            sample[path] = look_up(document, path, bare=is_bare)
            sample[path] = next((each for each in options if is_own(path, each)), sample[path])
    return sample


def searched_models(spec: Spec) -> list[ModelSpec]:
    """Lists the spec's own model, and each that one choice of its search gives."""
    models = [spec.model]
    for path, distribution in spec.tune.space.items() if spec.tune else ():
        if isinstance(distribution, Choice) and is_within(path, ("model", "vars")):
            models += [trial_spec(spec, {path: each}).model for each in distribution.values]
    return models


def lies_in_space(sample: Sample, tune: TuneSpec) -> bool:
    """Says whether the search could have drawn this sample."""
    return all(path in sample and each.holds(sample[path]) for path, each in tune.space.items())


def distinct_trials(spec: Spec, tune: TuneSpec) -> float:
    """Counts the samples in the space, and the spec's own values. A range makes it infinite."""
    size = math.prod(
        len(each.options) if each.options else math.inf for each in tune.space.values()
    )
    return size if size > MAX_TRIALS else size + (not lies_in_space(own_sample(spec, tune), tune))


def planned_trials(spec: Spec) -> int:
    """Returns the most trials that a search, or an ensemble of seeds, will run."""
    if (tune := spec.tune) is None:
        return MAX_TRIALS if spec.model.auto else spec.ensemble
    is_all_grid = len(tune.grid) == len(tune.space)
    if tune.trials and not is_all_grid:
        return tune.trials
    if isinstance(tune.scheduler, Pbt):
        return tune.trials or _POPULATION
    wanted = MAX_TRIALS if tune.time else _TRIALS_FOR_A_TARGET if tune.target else _TRIALS
    # After the spec's own values come whole passes over the grid.
    points = math.prod(map(len, tune.grid.values()))
    whole = 1 + points * math.ceil((max(wanted, spec.winners) - 1) / points)
    return int(min(tune.trials or whole, distinct_trials(spec, tune), MAX_TRIALS))


def check_variations(spec: Spec) -> None:
    """Finds the mistakes that show only when variables, changes and the space are tried out."""
    for name in spec.vars:
        if name not in spec.used_vars:
            raise SpecError(f"vars.{name}", f"is never used; write ${name} where it belongs")
    for index, change in enumerate(spec.changes):
        with _reported_at(f"changes.{index}.set"):
            if not _can_continue(trial_spec(spec, {}), spec_at(spec, change.epoch)):
                raise InputError(f"only these can change during training: {_CHANGEABLE}")
    if spec.tune:
        _check_space(spec, spec.tune)
        _check_budget(spec, spec.tune)


def _check_space(spec: Spec, tune: TuneSpec) -> None:
    """Tries every bound and choice, under every optimizer and schedule that the search tries."""
    for outer, inner in combinations(sorted(tune.space), 2):
        if inner.startswith(f"{outer}.") and outer not in VARIANTS:
            raise SpecError(f"tune.space.{inner}", f"lies inside {outer}, which is searched too")
    own = trial_spec(spec, {})
    for path in sorted(tune.space, key=lambda path: path not in VARIANTS):
        with _reported_at(f"tune.space.{path}", path):
            if not is_within(path, ("vars", *VARIABLE_PARTS)):
                raise InputError(_SEARCHABLE)
            for sample in _probes(tune, path):
                trial = trial_spec(spec, sample)
                if any(getattr(trial.train, key) != getattr(own.train, key) for key in _SHARED):
                    raise InputError(_SEARCHABLE)
                if trial.model.module not in (None, own.model.module):
                    raise InputError("a run keeps one model.module; vary its model.args")
                if trial.model.from_run != own.model.from_run or trial.model.auto:
                    raise InputError("a search cannot vary model.from_run, or try model: auto")
                if isinstance(tune.scheduler, Pbt) and not _can_continue(own, trial):
                    raise InputError(f"pbt copies weights, so it can vary only {_CHANGEABLE}")


def _check_budget(spec: Spec, tune: TuneSpec) -> None:
    if spec.winners > 1 and spec.winners > (trials := planned_trials(spec)):
        raise SpecError("ensemble", f"is more than the search's {trials} trials")
    if tune.target and tune.target > 1 and spec.train.metric not in LOWER_IS_BETTER:
        raise SpecError("tune.target", f"this metric is at most 1; write {tune.target / 100:g}")


def _probes(tune: TuneSpec, path: str) -> Iterator[Sample]:
    distribution = tune.space[path]
    values = list(distribution.values)
    if isinstance(distribution, Range):
        # Whole bounds would hide that the values between them are not whole.
        values.append(distribution.draw(Random(0)))
    variants = [
        {variant: choice}
        for variant in VARIANTS
        if variant in tune.space and variant != path
        if path.startswith(variant.removesuffix(".name") + ".")
        for choice in tune.space[variant].values
    ]
    return ({**variant, path: value} for variant in variants or [{}] for value in values)


@contextmanager
def _reported_at(path: str, obvious_path: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        first = error.problems[0] if isinstance(error, SpecProblemsError) else error
        if isinstance(first, SpecError) and first.path == obvious_path:
            raise SpecError(path, first.problem) from None
        raise SpecError(path, str(first)) from None


def _can_continue(before: Spec, after: Spec) -> bool:
    """Says whether one spec can go on from the other's weights and optimizer state."""
    return _fixed_part(before) == _fixed_part(after)


def _fixed_part(spec: Spec) -> tuple[Any, ...]:
    changeable: dict[str, Any] = {
        "vars": True,
        "data": {"augment"},
        "train": {"optimizer", "batch_size", "label_smoothing", "clip_norm"},
    }
    optimizer = spec.train.optimizer
    has_momentum = optimizer.name == "sgd" and optimizer.momentum > 0
    return _without_dropout_rates(spec.model_dump(exclude=changeable)), optimizer.name, has_momentum


def _without_dropout_rates(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_dropout_rates(item) for item in value]
    if isinstance(value, dict):
        return {
            key: key.endswith("dropout") or _without_dropout_rates(item)
            for key, item in value.items()
        }
    return value
