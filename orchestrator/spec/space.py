"""A search space: checking it, drawing samples from it, and the spec that a sample stands for."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from random import Random
from typing import Any

from orchestrator.errors import InputError, SpecError
from orchestrator.spec.paths import assign
from orchestrator.spec.problems import InvalidSpecError
from orchestrator.spec.root import Spec
from orchestrator.spec.tune import Integer, Range, TuneSpec

Sample = dict[str, Any]

# Trials must share one validation split and one metric, or their scores would not compare.
_SEARCHABLE = ("model.", "train.", "data.augment.", "data.scaling.")
_FIXED = ("train.metric", "train.precision")
_VARIANTS = ("train.optimizer", "train.optimizer.name", "train.schedule", "train.schedule.name")
_REDRAWS = 50


def trial_spec(spec: Spec, sample: Mapping[str, Any]) -> Spec:
    """The plain spec that one sample of the search stands for."""
    document = spec.to_document()
    del document["tune"], document["ensemble"]
    paths = sorted(sample, key=lambda path: (path not in _VARIANTS, path.count(".")))
    for path in paths:
        # Variants go first and are filled in again, as they decide which options exist.
        assign(document, path, sample[path], must_exist=True)
        if path in _VARIANTS:
            with suppress(InvalidSpecError):
                section = path.split(".")[1]
                filled = Spec.from_document(document).to_document()
                document["train"][section] = filled["train"][section]
    return Spec.from_document(document)


def draw_samples(spec: Spec) -> Iterator[Sample]:
    """Each trial's values, fixed by the seed. A sample repeats only if others are hard to find."""
    if (tune := spec.tune) is None:
        yield from ({"seed": spec.seed + member} for member in range(spec.ensemble))
        return
    random, seen = Random(spec.seed), set()
    for _ in range(tune.trials):
        for _ in range(_REDRAWS):
            sample = {path: tune.space[path].draw(random) for path in sorted(tune.space)}
            if repr(sample) not in seen:
                break
        seen.add(repr(sample))
        yield {path: sample[path] for path in tune.space}


def check_space(spec: Spec, tune: TuneSpec) -> None:
    """Tries every bound and choice, under every optimizer and schedule that the search tries."""
    for outer, inner in combinations(sorted(tune.space), 2):
        if inner.startswith(f"{outer}.") and outer not in _VARIANTS:
            raise SpecError(f"tune.space.{inner}", f"lies inside {outer}, which is searched too")
    for path in sorted(tune.space, key=lambda path: path not in _VARIANTS):
        if not f"{path}.".startswith(_SEARCHABLE) or path in _FIXED:
            allowed = "model, train (not its metric or precision), data.augment and data.scaling"
            raise SpecError(f"tune.space.{path}", f"a search can vary only {allowed}")
        for sample in _probes(tune, path):
            try:
                trial_spec(spec, sample)
            except InputError as error:
                first = error.problems[0] if isinstance(error, InvalidSpecError) else error
                is_own = isinstance(first, SpecError) and first.path == path
                reason = first.problem if isinstance(first, SpecError) and is_own else str(first)
                raise SpecError(f"tune.space.{path}", reason) from None


def _probes(tune: TuneSpec, path: str) -> Iterator[Sample]:
    distribution = tune.space[path]
    values = list(distribution.values)
    if isinstance(distribution, Range) and not isinstance(distribution, Integer):
        # Whole bounds would hide that the values between them are not whole.
        values.append(distribution.draw(Random(0)))
    variants = [
        {variant: choice}
        for variant in _VARIANTS
        if variant in tune.space and variant != path
        if path.startswith(variant.removesuffix(".name") + ".")
        for choice in tune.space[variant].values
    ]
    return ({**variant, path: value} for variant in variants or [{}] for value in values)
