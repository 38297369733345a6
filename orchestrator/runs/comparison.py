"""Runs side by side: their ranks, how sure those are, and what differs between their specs."""

from collections.abc import Iterator
from operator import or_
from typing import Any

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.training import Scores
from orchestrator.runs.results import read_result
from orchestrator.runs.statistics import interval, is_within_noise
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec

_MOST_LAYER_LINES = 4
_ABSENT = "-"


class Entry(Record):
    path: str
    status: str
    validation_accuracy: float | None
    test_accuracy: float | None
    test_interval: tuple[float, float] | None
    parameters: int
    seconds: float
    is_comparable: bool
    """Whether it was validated on the same images as the first."""
    is_within_noise: bool
    """Of the first, on validation data."""
    values: dict[str, Any]
    """Of the spec's paths that differ between the runs. For a search they are the winner's."""


class Comparison(Record):
    entries: list[Entry]
    """The best on validation data comes first."""
    notes: list[str]


def compare_runs(folders: list[RunFolder]) -> Comparison:
    def rank(pair: tuple[RunFolder, Result]) -> float:
        return -pair[1].validation.accuracy if pair[1].validation else 1

    ranked = sorted(((folder, read_result(folder)) for folder in folders), key=rank)
    values, bases = _differences([f for f, _ in ranked]), [_basis(f) for f, _ in ranked]
    entries = [
        _entry(folder, result, ranked[0][1].validation if index else None, basis == bases[0], own)
        for index, ((folder, result), basis, own) in enumerate(
            zip(ranked, bases, values, strict=True)
        )
    ]
    return Comparison(entries=entries, notes=list(_notes(entries)))


def _entry(
    folder: RunFolder,
    result: Result,
    best: Scores | None,
    is_comparable: bool,
    values: dict[str, Any],
) -> Entry:
    validation, test = result.validation, result.test
    # A result has the time of its last attempt only.
    spent = folder.search_state().seconds or sum(epoch.seconds for epoch in result.history)
    return Entry(
        path=str(folder.path),
        status=result.status,
        validation_accuracy=validation.accuracy if validation else None,
        test_accuracy=test.accuracy if test else None,
        test_interval=interval(test) if test else None,
        parameters=result.parameters,
        seconds=max(result.seconds or 0, spent),
        is_comparable=is_comparable,
        is_within_noise=bool(
            is_comparable and best and validation and is_within_noise(best, validation)
        ),
        values=values,
    )


def _notes(entries: list[Entry]) -> Iterator[str]:
    if others := [each.path for each in entries if not each.is_comparable]:
        yield (
            f"{', '.join(others)} used other data than {entries[0].path}, or another split of it, "
            f"so their scores do not compare."
        )
    if close := [each.path for each in entries if each.is_within_noise]:
        yield (
            f"The gap from {entries[0].path} to {', '.join(close)} is within noise: there are too "
            f"few validation images to rank them."
        )


def _basis(folder: RunFolder) -> tuple[Any, ...]:
    data = folder.manifest().outline.data
    return (
        data.digest,
        data.class_counts["validation"],
        folder.spec.data.split_seed,
        folder.spec.data.limit,
    )


def _differences(folders: list[RunFolder]) -> list[dict[str, Any]]:
    specs = [folder.trained_spec() for folder in folders]
    layers = _differing([_layer_options(spec.model) for spec in specs])
    if len(layers[0]) > _MOST_LAYER_LINES:
        layers = _differing([_whole_layers(spec.model) for spec in specs])
    others = _differing(list(map(_other_values, folders, specs)))
    return list(map(or_, layers, others))


def _layer_options(model: ModelSpec) -> dict[str, Any]:
    return dict(_lines(model.model_dump().get("layers", []), "model.layers"))


def _whole_layers(model: ModelSpec) -> dict[str, Any]:
    layers = model.model_dump(exclude_defaults=True).get("layers", [])
    return {f"model.layers.{index}": layer for index, layer in enumerate(layers)}


def _other_values(folder: RunFolder, spec: Spec) -> dict[str, Any]:
    document = spec.model_dump(exclude={"name", "vars", "tune"})
    document["model"] = folder.relative(spec.model).model_dump(exclude={"layers"})
    searched = {"tune.space": sorted(folder.spec.tune.space)} if folder.spec.tune else {}
    return {**dict(_lines(document, "")), "ensemble": folder.spec.ensemble, **searched}


def _differing(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    paths = dict.fromkeys(path for table in tables for path in table)
    differing = [path for path in paths if len({repr(t.get(path, _ABSENT)) for t in tables}) > 1]
    # An option that only another optimizer, say, has follows from that one difference.
    kept = [
        p
        for p in differing
        if all(p in t for t in tables) or f"{p.rpartition('.')[0]}.name" not in differing
    ]
    return [{path: table.get(path, _ABSENT) for path in kept} for table in tables]


def _lines(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_layers = isinstance(value, list) and path.endswith("layers")
    if not (isinstance(value, dict) or is_layers):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _lines(item, f"{path}.{key}".lstrip("."))
