"""Ranks runs, averages those that repeat one spec, and tells which gaps are more than noise."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from statistics import fmean, stdev
from typing import Any

from orchestrator.errors import InputError, some_of
from orchestrator.runs.differences import differences
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.paired import Gap, Observation, paired_gap
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Result, ValidationMistakes
from orchestrator.runs.results import read_result
from orchestrator.runs.statistics import interval, is_within_noise
from orchestrator.spec.data import DATA_PATHS, TaskName
from orchestrator.spec.train import METRICS, Metric
from orchestrator.storage.files import read_record
from orchestrator.storage.locations import locate

_SHORT_NAMES = {"mean_average_precision": "mAP", "r2": "R²"} | {
    name: name.upper() for name in ("f1", "auc", "ece", "mae", "rmse")
}
_MIXED_METRICS = (
    "The runs differ in train.metric ({metrics}), so they are ranked by validation {main}. Each "
    "run's best epoch was still chosen by its own metric."
)
_OTHER_DATA = (
    "{others} used other data than {first}, or another split of it, so their scores do not compare."
)
_UNKNOWN_SPLIT = (
    "{others} used the same data as {first}, but under a release that may have split it "
    "differently, so their scores may not compare."
)
_WITHIN_NOISE = (
    "The gap from {first} to {others} is within noise: there are too few validation images to "
    "rank them."
)
_UNKNOWN_NOISE = (
    "It is unknown whether the gap from {first} to {others} is within noise, as earlier releases "
    "did not record how much the loss varies between images."
)


class ComparisonRow(Record):
    """One run's row in a `Comparison`."""

    path: str
    status: str
    validation_score: float | None
    """The value of the comparison's metric."""
    validation_accuracy: float | None
    test_accuracy: float | None
    test_score: float | None
    test_interval: tuple[float, float] | None
    """`test_score` is the task's main metric, such as the accuracy, and this is its interval."""
    parameters: int
    seconds: float
    is_comparable: bool
    """Whether it was validated on the same images as the best run."""
    is_within_noise: bool
    """Whether its gap to the best run, on validation data, could be chance."""
    values: dict[str, Any]
    """Its value of each setting that differs between the runs. A search gives its winner's."""
    published: float | None = None
    """The test score that its spec names to compare with."""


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


class Comparison(Record):
    """The ranking that `compare` returns, with `notes` on how far to trust it."""

    task: TaskName
    metric: Metric
    """What the runs are ranked by: their `train.metric`, or the task's main one if that differs."""
    entries: list[ComparisonRow]
    """The best on validation data comes first."""
    specs: list[SpecRow]
    """If a spec has several runs, there is a row for each spec, with the best mean first."""
    notes: list[str]


def metric_name(metric: str) -> str:
    """Spells a metric for use in a sentence."""
    return _SHORT_NAMES.get(metric, metric.replace("_", " "))


@dataclass(frozen=True)
class _Run:
    folder: RunFolder
    result: Result

    def objective(self, metric: Metric) -> float:
        return scores.objective(metric) if (scores := self.result.validation) else -math.inf

    @cached_property
    def data(self) -> DataSummary:
        return self.folder.manifest().outline.data

    @cached_property
    def experiment(self) -> str:
        """What this run has in common with those that repeat it with other seeds or folds."""
        spec, data = self.folder.spec, self.data
        # Files may move between two runs, so they count by their names or their content.
        varied = dict[str, Any](seed=True, repeats=True, loggers=True)
        varied["data"] = {"fold", "leave_out", *DATA_PATHS}
        plain = spec.model_copy(update={"model": self.folder.relative(spec.model)})
        file = locate(spec.model.module_file) if spec.model.module else None
        code = file.read_bytes() if file and file.exists() else None
        left_out = PurePath(spec.data.leave_out or "").name, sum(data.left_out.values())
        extensions = self.folder.manifest().schedules[1:]
        return repr((plain.model_dump(exclude=varied), data.digest, left_out, code, extensions))

    def observation(self, split: int) -> Observation:
        """Describes the run for a paired test. Equal values of `split` mean the same images."""
        assert self.result.validation
        record = read_record(self.folder.mistakes_file, ValidationMistakes)
        mistakes = record.positions if record and self.result.status == "finished" else None
        images = f"{split}/{self.result.validation.count}"  # Some runs score only a part of it.
        seed, trained = self.folder.spec.seed, self.data.count("train")
        return Observation(self.result.validation, seed, images, trained, mistakes)


def compare_runs(folders: list[RunFolder]) -> Comparison:
    """Ranks one or more runs on validation data. The test scores play no part in that."""
    runs = [_Run(folder, read_result(folder)) for folder in folders]
    task, *other_tasks = sorted({run.result.task for run in runs})
    if other_tasks:
        raise InputError(f"{task} runs and {other_tasks[0]} runs have no score in common")
    metrics, main = sorted({run.result.metric for run in runs}), METRICS[task][0]
    metric = metrics[0] if len(metrics) == 1 else main
    runs.sort(key=lambda run: -run.objective(metric))
    entries, notes = _run_rows(runs, metric, main)
    if specs := _spec_rows(runs, metric, main):
        notes = list(_notes_on_specs(specs, runs))
    if len(metrics) > 1:
        notes.insert(0, _MIXED_METRICS.format(metrics=", ".join(metrics), main=metric_name(main)))
    return Comparison(task=task, metric=metric, entries=entries, specs=specs, notes=notes)


def _run_rows(
    runs: list[_Run], metric: Metric, main: Metric
) -> tuple[list[ComparisonRow], list[str]]:
    first, entries = runs[0], list[ComparisonRow]()
    remarks: dict[str, list[str]] = defaultdict(list)
    for run, values in zip(runs, differences([run.folder for run in runs]), strict=True):
        folder, result = run.folder, run.result
        is_comparable, is_close = _has_same_validation_images(first, run), None
        if not is_comparable:
            remark = _OTHER_DATA if is_comparable is False else _UNKNOWN_SPLIT
            remarks[remark].append(str(folder.path))
        elif entries and first.result.validation and result.validation:
            is_close = _is_close(first.observation(0), run.observation(0), metric)
            if is_close is not False:
                remarks[_WITHIN_NOISE if is_close else _UNKNOWN_NOISE].append(str(folder.path))
        validation, test = result.validation, result.test
        # A result has the time of its last attempt only.
        spent = folder.search_state().seconds or sum(epoch.seconds for epoch in result.history)
        entry = ComparisonRow(
            path=str(folder.path),
            status=result.status,
            validation_score=validation.value(metric) if validation else None,
            validation_accuracy=validation.accuracy if validation else None,
            test_accuracy=test.accuracy if test else None,
            test_score=test.value(main) if test else None,
            test_interval=interval(test, main) if test else None,
            parameters=result.parameters,
            seconds=max(result.seconds or 0, spent),
            is_comparable=bool(is_comparable),
            is_within_noise=bool(is_close),
            values=values,
            published=folder.spec.published,
        )
        entries.append(entry)
    notes = [
        text.format(first=first.folder.path, others=", ".join(others))
        for text, others in remarks.items()
    ]
    return entries, notes


def _is_close(best: Observation, other: Observation, metric: Metric) -> bool | None:
    can_pair = metric == "accuracy" and None not in (best.mistakes, other.mistakes)
    if can_pair and (gap := paired_gap([best], [other], metric)):
        return not gap.is_real
    return is_within_noise(best.scores, other.scores, metric)


def _spec_rows(runs: list[_Run], metric: Metric, main: Metric) -> list[SpecRow]:
    """Returns a row for each spec, unless every spec has only one run."""
    by_spec = defaultdict[str, dict[tuple[int, int | None], _Run]](dict)
    for run in runs:
        # The same seed and fold twice would look like two runs that agree.
        by_spec[run.experiment].setdefault((run.folder.spec.seed, run.folder.spec.data.fold), run)
    if all(len(each) == 1 for each in by_spec.values()):
        return []
    finished = ([r for r in g.values() if r.result.status == "finished"] for g in by_spec.values())
    groups = sorted(filter(None, finished), key=lambda g: -fmean(r.objective(metric) for r in g))

    splits: list[_Run] = []

    def split_of(run: _Run) -> int:
        for index, earlier in enumerate(splits):
            if _has_same_validation_images(earlier, run):
                return index
        splits.append(run)
        return len(splits) - 1

    observed = {id(g): [run.observation(split_of(run)) for run in g] for g in groups}

    def row(group: list[_Run], values: dict[str, Any]) -> SpecRow:
        results = [run.result for run in group]
        best, own = observed[id(groups[0])], observed[id(group)]
        return SpecRow(
            name=results[0].name,
            paths=sorted(str(run.folder.path) for run in group),
            validation=Spread.of(each.scores.value(metric) for each in own),
            test=Spread.of(each.test.value(main) for each in results if each.test),
            published=group[0].folder.spec.published,
            gap=None if group is groups[0] else paired_gap(best, own, metric),
            values={path: v for path, v in values.items() if path not in ("seed", "data.fold")},
        )

    return list(
        map(row, groups, differences([each[0].folder for each in groups]) if groups else [])
    )


def _notes_on_specs(rows: list[SpecRow], runs: list[_Run]) -> Iterator[str]:
    if unfinished := [str(run.folder.path) for run in runs if run.result.status != "finished"]:
        yield f"The means leave out the runs that have not finished: {some_of(unfinished)}."
    if unpaired := [row.name for row in rows[1:] if row.gap is None]:
        yield _OTHER_DATA.format(first=rows[0].name, others=", ".join(unpaired))


def _has_same_validation_images(first: _Run, second: _Run) -> bool | None:
    """Tells whether two runs have the same images and split, or gives None if that is unknown."""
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
