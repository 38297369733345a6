"""Ranks runs, tells whether their gaps are more than noise, and finds how their specs differ."""

import math
from collections import defaultdict
from collections.abc import Iterator
from operator import or_
from typing import Any

from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.base import Record
from orchestrator.runs.results import read_result
from orchestrator.runs.statistics import interval, is_within_noise
from orchestrator.spec.data import TaskName
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec
from orchestrator.spec.train import METRICS, Metric

_MAX_LAYER_ROWS = 4
_ABSENT = "-"
_SHORT_NAMES = {"mean_average_precision": "mAP", "r2": "R²"} | {
    name: name.upper() for name in ("f1", "auc", "mae", "rmse")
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


class Comparison(Record):
    """The ranking that `compare` returns, with `notes` on how far to trust it."""

    task: TaskName
    metric: Metric
    """What the runs are ranked by: their `train.metric`, or the task's main one if that differs."""
    entries: list[ComparisonRow]
    """The best on validation data comes first."""
    notes: list[str]


def metric_name(metric: str) -> str:
    """Spells a metric for use in a sentence."""
    return _SHORT_NAMES.get(metric, metric.replace("_", " "))


def compare_runs(folders: list[RunFolder]) -> Comparison:
    """Ranks one or more runs on validation data. The test scores play no part in that."""
    runs = [(folder, read_result(folder)) for folder in folders]
    task, *other_tasks = sorted({result.task for _, result in runs})
    if other_tasks:
        raise InputError(f"{task} runs and {other_tasks[0]} runs have no score in common")
    metrics, main = sorted({result.metric for _, result in runs}), METRICS[task][0]
    metric = metrics[0] if len(metrics) == 1 else main
    runs.sort(key=lambda run: -v.objective(metric) if (v := run[1].validation) else math.inf)
    (first_folder, first), differences = runs[0], _differences([folder for folder, _ in runs])
    entries: list[ComparisonRow] = []
    remarks: dict[str, list[RunFolder]] = defaultdict(list)
    for (folder, result), values in zip(runs, differences, strict=True):
        is_comparable, is_close = _has_same_validation_images(first_folder, folder), None
        if not is_comparable:
            remarks[_OTHER_DATA if is_comparable is False else _UNKNOWN_SPLIT].append(folder)
        elif entries and first.validation and result.validation:
            is_close = is_within_noise(first.validation, result.validation, metric)
            if is_close is not False:
                remarks[_WITHIN_NOISE if is_close else _UNKNOWN_NOISE].append(folder)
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
        )
        entries.append(entry)
    notes = [
        text.format(first=first_folder.path, others=", ".join(str(each.path) for each in others))
        for text, others in remarks.items()
    ]
    if len(metrics) > 1:
        notes.insert(0, _MIXED_METRICS.format(metrics=", ".join(metrics), main=metric_name(main)))
    return Comparison(task=task, metric=metric, entries=entries, notes=notes)


def _has_same_validation_images(first: RunFolder, second: RunFolder) -> bool | None:
    """Tells whether two runs have the same images and split, or gives None if that is unknown."""
    ours, theirs = first.manifest().outline.data, second.manifest().outline.data
    specs = first.spec.data, second.spec.data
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


def _differences(folders: list[RunFolder]) -> list[dict[str, Any]]:
    specs = [folder.trained_spec() for folder in folders]
    layers = _differing([_layer_options(spec.model) for spec in specs])
    if len(layers[0]) > _MAX_LAYER_ROWS:
        layers = _differing([_whole_layers(spec.model) for spec in specs])
    others = _differing(list(map(_other_values, folders, specs)))
    return list(map(or_, layers, others))


def _layer_options(model: ModelSpec) -> dict[str, Any]:
    return dict(_flatten(model.model_dump().get("layers", []), "model.layers"))


def _whole_layers(model: ModelSpec) -> dict[str, Any]:
    layers = model.model_dump(exclude_defaults=True).get("layers", [])
    return {f"model.layers.{index}": layer for index, layer in enumerate(layers)}


def _other_values(folder: RunFolder, spec: Spec) -> dict[str, Any]:
    document = spec.model_dump(exclude={"name", "task", "vars", "tune"})
    document["model"] = folder.relative(spec.model).model_dump(exclude={"layers"})
    searched = {"tune.space": sorted(folder.spec.tune.space)} if folder.spec.tune else {}
    return {**dict(_flatten(document, "")), "ensemble": folder.spec.ensemble, **searched}


def _differing(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    paths = dict.fromkeys(path for table in tables for path in table)
    differing = [path for path in paths if len({repr(t.get(path, _ABSENT)) for t in tables}) > 1]
    # If the optimizers differ, say, then the options that only one of them has are no news.
    shared = set(paths).intersection(*tables)
    kept = [p for p in differing if p in shared or f"{p.rpartition('.')[0]}.name" not in differing]
    return [{path: table.get(path, _ABSENT) for path in kept} for table in tables]


def _flatten(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_layers = isinstance(value, list) and path.endswith("layers")
    if not (isinstance(value, dict) or is_layers):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flatten(item, f"{path}.{key}".lstrip("."))
