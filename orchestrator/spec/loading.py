"""From a file or a mapping, plus overrides, to a checked spec."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from orchestrator.errors import InputError, SpecError
from orchestrator.spec.checks import check_variations
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.paths import assign
from orchestrator.spec.problems import InvalidSpecError
from orchestrator.spec.root import Spec
from orchestrator.spec.yaml_text import MAX_BYTES, read_yaml
from orchestrator.storage.locations import Location, Remote, is_url, locate, on_disk

SpecSource = str | os.PathLike[str] | Remote | Mapping[str, Any]

_MOST_PROBLEMS = 4
_PATHS = (*(f"data.{key}" for key in DATA_PATHS), "model.module")


@dataclass(frozen=True)
class Origin:
    """Where each value of a spec was written."""

    source: str
    lines: Mapping[str, int] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Gives every spec error from the block its file and line."""
        try:
            yield
        except (SpecError, InvalidSpecError) as error:
            problems = [error] if isinstance(error, SpecError) else error.problems
            messages = [f"{self.place(problem.path)}: {problem}" for problem in problems]
            if (hidden := len(messages) - _MOST_PROBLEMS) > 0:
                messages[_MOST_PROBLEMS:] = [f"and {hidden} more"]
            raise InputError("\n".join(messages)) from None

    def place(self, path: str) -> str:
        """Where a value, or else the section that should hold it, was written."""
        for override in self.overridden:
            made_by_override = f"{override}.".startswith(f"{path}.") and path not in self.lines
            if made_by_override or f"{path}.".startswith(f"{override}."):
                return "--set"
        while path and path not in self.lines:
            path = path.rpartition(".")[0]
        return f"{self.source}:{self.lines[path]}" if path else self.source


def load_spec(source: SpecSource, overrides: Mapping[str, Any] = {}) -> tuple[Spec, Origin]:
    if isinstance(source, Mapping):
        document, origin = _plain(dict(source)), Origin("spec", overridden=tuple(overrides))
    else:
        document, lines = _read_file(file := locate(source))
        origin = Origin(str(file), lines, tuple(overrides))
    with origin.locating():
        for path, value in overrides.items():
            assign(document, path, _plain(value))
        _anchor_paths(document, Path())
        spec = Spec.from_document(document)
        check_variations(spec)
    return spec, origin


def parse_override(text: str) -> tuple[str, Any]:
    path, equals, value = text.partition("=")
    if not (equals and path.strip()):
        raise InputError(f"--set takes PATH=VALUE, such as train.epochs=3; found '{text}'")
    path = path.strip()
    if path in ("name", *_PATHS) and value != "null":
        return path, value  # Text as typed: YAML would cut it at a # or read 007 as 7.
    return path, read_yaml(os.fsencode(value), f"--set {path}", under=path)[0]


def _read_file(path: Location) -> tuple[dict[str, Any], dict[str, int]]:
    try:
        with on_disk(path) as local, local.open("rb") as file:
            document, lines = read_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read the spec {path}: {error.strerror or error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: a spec is a mapping with at least `data` and `model`")
    _anchor_paths(document, path.parent)
    return {"name": PurePath(path.name).stem[:100], **document}, lines


def _plain(value: Any) -> Any:
    """A copy made of what YAML could hold: tuples and arrays become lists, and paths text."""
    return json.loads(json.dumps(value, default=lambda x: getattr(x, "tolist", x.__str__)()))


def _anchor_paths(document: dict[str, Any], folder: Location) -> None:
    for section, key in (path.split(".") for path in _PATHS):
        holder = document.get(section)
        if isinstance(holder, dict) and type(holder.get(key)) in (str, int) and holder[key] != "":
            # After a model's file comes the name of its class.
            path, colon, name = (
                str(holder[key]).rpartition(":") if key == "module" else (str(holder[key]), "", "")
            )
            holder[key] = f"{_anchored(path, folder)}{colon}{name}" if path else name


def _anchored(path: str, folder: Location) -> Location | str:
    if is_url(path):
        return path
    place = locate(path)
    if isinstance(place, Path) and not place.is_absolute():
        place = folder / str(place)
    return place.resolve() if isinstance(place, Path) else place
