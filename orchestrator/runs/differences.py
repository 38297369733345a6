"""Finds the settings in which the specs of some runs differ."""

from collections.abc import Iterator
from operator import or_
from typing import Any

from orchestrator.runs.folder import RunFolder
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec

_MAX_LAYER_ROWS = 4
_ABSENT = "-"


def differences(folders: list[RunFolder]) -> list[dict[str, Any]]:
    """Returns each run's values of the settings that are not the same in all of them."""
    specs = [folder.trained_spec() for folder in folders]
    layers = _differing([_layer_options(spec.model) for spec in specs])
    if len(layers[0]) > _MAX_LAYER_ROWS:
        layers = _differing([_whole_layers(spec.model) for spec in specs])
    others = _differing(list(map(_other_values, folders, specs)))
    return list(map(or_, layers, others))


def _layer_options(model: ModelSpec) -> dict[str, Any]:
    return dict(flatten(model.model_dump().get("layers", []), "model.layers"))


def _whole_layers(model: ModelSpec) -> dict[str, Any]:
    layers = model.model_dump(exclude_defaults=True).get("layers", [])
    return {f"model.layers.{index}": layer for index, layer in enumerate(layers)}


def _other_values(folder: RunFolder, spec: Spec) -> dict[str, Any]:
    document = spec.model_dump(
        exclude={"name", "task", "vars", "tune", "published", "repeats", "loggers"}
    )
    document["model"] = folder.relative(spec.model).model_dump(exclude={"layers"})
    searched = {"tune.space": sorted(folder.spec.tune.space)} if folder.spec.tune else {}
    return {**dict(flatten(document, "")), "ensemble": folder.spec.ensemble, **searched}


def _differing(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    paths = dict.fromkeys(path for table in tables for path in table)
    differing = [path for path in paths if len({repr(t.get(path, _ABSENT)) for t in tables}) > 1]
    # If the optimizers differ, say, then the options that only one of them has are no news.
    shared = set(paths).intersection(*tables)
    kept = [p for p in differing if p in shared or f"{p.rpartition('.')[0]}.name" not in differing]
    return [{path: table.get(path, _ABSENT) for path in kept} for table in tables]


def flatten(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields the dotted path and the value of everything in a part of a spec."""
    is_layers = isinstance(value, list) and path.endswith("layers")
    if not (isinstance(value, dict) or is_layers):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flatten(item, f"{path}.{key}".lstrip("."))
