"""Sums up the runs that repeat a spec with other seeds or folds, and ranks those specs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev
from typing import Any, NamedTuple

from orchestrator.runs.compared_run import ComparedRun, has_same_validation_images
from orchestrator.runs.differences import differences
from orchestrator.runs.paired import Gap, Observation, paired_gap
from orchestrator.runs.records.base import Record
from orchestrator.spec.train import Metric


class Spread(Record):
    """The mean of several runs' scores, and their standard deviation if there are two or more."""

    mean: float
    std: float | None

    @classmethod
    def of(cls, scores: Iterable[float | None]) -> "Spread | None":
        """Summarises the scores that exist."""
        if not (values := [each for each in scores if each is not None]):
            return None
        return cls(mean=fmean(values), std=stdev(values) if len(values) > 1 else None)


class SpecRow(Record):
    """The finished runs of one spec, which differ only in their seeds and their folds."""

    name: str
    paths: list[str]
    validation: Spread | None
    test: Spread | None
    """They have the metrics of a run's `validation_score` and `test_score`."""
    published: float | None
    gap: Gap | None
    """How far it is behind the first row. It is None if the two share no validation images."""
    values: dict[str, Any]


class _Group(NamedTuple):
    runs: list[ComparedRun]
    observations: list[Observation]


def spec_rows(runs: list[ComparedRun], metric: Metric, main: Metric) -> list[SpecRow]:
    """Returns a row for each spec with a finished run, if any spec has several seeds or folds."""
    by_spec = defaultdict[str, dict[tuple[int, int | None], ComparedRun]](dict)
    for run in runs:
        # The same seed and fold twice would look like two runs that agree.
        by_spec[run.experiment].setdefault((run.folder.spec.seed, run.folder.spec.data.fold), run)
    if len(by_spec) == sum(map(len, by_spec.values())) and not any(map(_spans_folds, runs)):
        return []
    finished = ([r for r in g.values() if r.result.status == "finished"] for g in by_spec.values())
    if not (groups := _ranked(_observed(filter(None, finished)), metric)):
        return []
    names = Counter(group.runs[0].result.name for group in groups)

    def row(group: _Group, values: dict[str, Any]) -> SpecRow:
        first, best = min(group.runs, key=lambda run: str(run.folder.path)), groups[0]
        is_unique = names[first.result.name] == 1
        return SpecRow(
            name=first.result.name if is_unique else first.folder.path.name.partition(".")[0],
            paths=sorted(str(run.folder.path) for run in group.runs),
            validation=Spread.of(each.scores.value(metric) for each in group.observations),
            test=Spread.of(run.result.test.value(main) for run in group.runs if run.result.test),
            published=first.folder.spec.published,
            gap=None
            if group is best
            else paired_gap(best.observations, group.observations, metric),
            values={path: v for path, v in values.items() if path not in ("seed", "data.fold")},
        )

    return list(map(row, groups, differences([group.runs[0].folder for group in groups])))


def _spans_folds(run: ComparedRun) -> bool:
    return run.folder.spec.data.open_folds > 1


def _observed(groups: Iterable[list[ComparedRun]]) -> list[_Group]:
    """Outside cross-validation, a split is named by the first run that was validated on it."""
    firsts: list[ComparedRun] = []

    def observations_of(run: ComparedRun) -> list[Observation]:
        if run.folder.spec.data.folds:
            return run.fold_observations()
        first = next((each for each in firsts if has_same_validation_images(each, run)), None)
        if first is None:
            firsts.append(first := run)
        return [run.observation(str(first.folder.path))]

    return [_Group(runs, [x for run in runs for x in observations_of(run)]) for runs in groups]


def _ranked(groups: list[_Group], metric: Metric) -> list[_Group]:
    """Some folds are easier than others, so only those that all specs have count, if any."""
    splits = [{each.split for each in group.observations} for group in groups]
    shared = set.intersection(*splits) if splits else set()

    def mean_of(group: _Group) -> float:
        counted = [each for each in group.observations if each.split in shared]
        return fmean(each.scores.objective(metric) for each in counted or group.observations)

    return sorted(groups, key=mean_of, reverse=True)
