"""What only trying a spec's variations can show to be wrong: its space, changes and variables."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from random import Random

from orchestrator.errors import InputError, SpecError
from orchestrator.spec.changes import CHANGEABLE, can_hand_over, spec_at
from orchestrator.spec.problems import InvalidSpecError
from orchestrator.spec.root import VARIABLE_PARTS, VARIANTS, Spec, is_within
from orchestrator.spec.space import Sample, planned_trials, trial_spec
from orchestrator.spec.tune import Pbt, Range, TuneSpec

_SEARCHABLE = (
    "a search can vary only vars, model, train (not its metric or precision), data.augment and "
    "data.scaling"
)


def check_variations(spec: Spec) -> None:
    for name in spec.vars:
        if name not in spec.used_vars:
            raise SpecError(f"vars.{name}", f"is never used; write ${name} where it belongs")
    for index, change in enumerate(spec.changes):
        with _blaming(f"changes.{index}.set"):
            if not can_hand_over(trial_spec(spec, {}), spec_at(spec, change.epoch)):
                raise InputError(f"only these can change during training: {CHANGEABLE}")
    if spec.tune:
        _check_space(spec, spec.tune)
        _check_budget(spec, spec.tune)


def _check_space(spec: Spec, tune: TuneSpec) -> None:
    """Tries every bound and choice, under every optimizer and schedule that the search tries."""
    for outer, inner in combinations(sorted(tune.space), 2):
        if inner.startswith(f"{outer}.") and outer not in VARIANTS:
            raise SpecError(f"tune.space.{inner}", f"lies inside {outer}, which is searched too")
    own, shared = trial_spec(spec, {}), (spec.train.metric, spec.train.precision)
    for path in sorted(tune.space, key=lambda path: path not in VARIANTS):
        with _blaming(f"tune.space.{path}", path):
            if not is_within(path, ("vars", *VARIABLE_PARTS)):
                raise InputError(_SEARCHABLE)
            for sample in _probes(tune, path):
                trial = trial_spec(spec, sample)
                if (trial.train.metric, trial.train.precision) != shared:
                    raise InputError(_SEARCHABLE)
                if trial.model.module not in (None, own.model.module):
                    raise InputError("a run keeps one model.module; vary its model.args")
                if isinstance(tune.scheduler, Pbt) and not can_hand_over(own, trial):
                    raise InputError(f"pbt copies weights, so it can vary only {CHANGEABLE}")


def _check_budget(spec: Spec, tune: TuneSpec) -> None:
    if spec.ensemble > 1 and spec.ensemble > (trials := planned_trials(spec)):
        raise SpecError("ensemble", f"is more than the search's {trials} trials")
    if tune.target and tune.target > 1 and spec.train.metric != "loss":
        raise SpecError("tune.target", f"accuracy runs from 0 to 1; write {tune.target / 100:g}")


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
def _blaming(culprit: str, obvious_path: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        first = error.problems[0] if isinstance(error, InvalidSpecError) else error
        if isinstance(first, SpecError) and first.path == obvious_path:
            raise SpecError(culprit, first.problem) from None
        raise SpecError(culprit, str(first)) from None
