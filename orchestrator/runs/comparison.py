"""Ranks runs, averages those that repeat one spec, and tells which gaps are more than noise."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import InputError, some_of
from orchestrator.runs.compared_run import ComparedRun, has_same_validation_images
from orchestrator.runs.differences import differences
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.paired import Observation, paired_gap
from orchestrator.runs.records.base import Record
from orchestrator.runs.results import read_result
from orchestrator.runs.spec_rows import SpecRow, spec_rows
from orchestrator.runs.statistics import interval, is_within_noise
from orchestrator.spec.data import TaskName
from orchestrator.spec.train import METRICS, Metric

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


def compare_runs(folders: list[RunFolder]) -> Comparison:
    """Ranks one or more runs on validation data. The test scores play no part in that."""
    runs = [ComparedRun(folder, read_result(folder)) for folder in folders]
    task, *other_tasks = sorted({run.result.task for run in runs})
    if other_tasks:
        raise InputError(f"{task} runs and {other_tasks[0]} runs have no score in common")
    metrics, main = sorted({run.result.metric for run in runs}), METRICS[task][0]
    metric = metrics[0] if len(metrics) == 1 else main
    runs.sort(key=lambda run: -v.objective(metric) if (v := run.result.validation) else math.inf)
    entries, notes = _run_rows(runs, metric, main)
    if specs := spec_rows(runs, metric, main):
        notes = list(_notes_on_specs(specs, runs))
    if len(metrics) > 1:
        notes.insert(0, _MIXED_METRICS.format(metrics=", ".join(metrics), main=metric_name(main)))
    return Comparison(task=task, metric=metric, entries=entries, specs=specs, notes=notes)


def _run_rows(
    runs: list[ComparedRun], metric: Metric, main: Metric
) -> tuple[list[ComparisonRow], list[str]]:
    first, entries = runs[0], list[ComparisonRow]()
    remarks: dict[str, list[str]] = defaultdict(list)
    for run, values in zip(runs, differences([run.folder for run in runs]), strict=True):
        folder, result = run.folder, run.result
        is_comparable, is_close = has_same_validation_images(first, run), None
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


def _notes_on_specs(rows: list[SpecRow], runs: list[ComparedRun]) -> Iterator[str]:
    if unfinished := [str(run.folder.path) for run in runs if run.result.status != "finished"]:
        yield f"The means leave out the runs that have not finished: {some_of(unfinished)}."
    if unpaired := [row.name for row in rows[1:] if row.gap is None]:
        yield _OTHER_DATA.format(first=rows[0].name, others=", ".join(unpaired))
