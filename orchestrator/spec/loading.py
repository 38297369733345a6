"""From a file or a mapping, plus overrides, to a checked spec."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, SpecError
from orchestrator.spec.checks import check_variations
from orchestrator.spec.paths import assign
from orchestrator.spec.problems import InvalidSpecError
from orchestrator.spec.root import Spec
from orchestrator.spec.yaml_text import MAX_BYTES, read_yaml

SpecSource = str | os.PathLike[str] | Mapping[str, Any]

_MOST_PROBLEMS = 4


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
        document, lines = _read_file(_expanded(source))
        origin = Origin(os.fspath(source), lines, tuple(overrides))
    with origin.locating():
        for path, value in overrides.items():
            assign(document, path, _plain(value))
        _anchor_data_path(document, Path())
        spec = Spec.from_document(document)
        check_variations(spec)
    return spec, origin


def parse_override(text: str) -> tuple[str, Any]:
    path, equals, value = text.partition("=")
    if not (equals and path.strip()):
        raise InputError(f"--set takes PATH=VALUE, such as train.epochs=3; found '{text}'")
    path = path.strip()
    if path in ("name", "data.path") and value != "null":
        return path, value  # Text as typed: YAML would cut it at a # or read 007 as 7.
    return path, read_yaml(os.fsencode(value), f"--set {path}")[0]


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    try:
        with path.open("rb") as file:
            document, lines = read_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read the spec {path}: {error.strerror}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: a spec is a mapping with at least `data` and `model`")
    _anchor_data_path(document, path.parent)
    return {"name": path.stem[:100], **document}, lines


def _plain(value: Any) -> Any:
    """A copy made of what YAML could hold: tuples become lists, and paths become text."""
    return json.loads(json.dumps(value, default=str))


def _anchor_data_path(document: dict[str, Any], folder: Path) -> None:
    data = document.get("data")
    if isinstance(data, dict) and type(data.get("path")) in (str, int) and data["path"] != "":
        data["path"] = str((folder / _expanded(str(data["path"]))).resolve())


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises for an unknown user)
