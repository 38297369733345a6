"""Loads a checked spec from a file or a mapping, with overrides, and finds the example specs."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from orchestrator.errors import InputError, SpecError
from orchestrator.spec.base import SpecProblemsError, suggest
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.paths import assign
from orchestrator.spec.root import Spec
from orchestrator.spec.space import check_variations
from orchestrator.spec.yaml_text import MAX_BYTES, read_yaml
from orchestrator.storage.locations import Location, RemotePath, is_url, locate, on_disk

SpecSource = str | os.PathLike[str] | RemotePath | Mapping[str, Any]

_MOST_PROBLEMS = 4
_DATA_PATHS = tuple(f"data.{key}" for key in DATA_PATHS)
_PATHS = (*_DATA_PATHS, "data.leave_out", "model.module", "model.from_run")
_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
_EXAMPLES = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


@dataclass(frozen=True)
class SpecOrigin:
    """Records where each value of a spec was written, so that an error can name the line."""

    source: str
    lines: Mapping[str, int] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Gives every spec error from the block its file and line."""
        try:
            yield
        except (SpecError, SpecProblemsError) as error:
            problems = [error] if isinstance(error, SpecError) else error.problems
            messages = [f"{self.file_and_line(problem.path)}: {problem}" for problem in problems]
            if (hidden := len(messages) - _MOST_PROBLEMS) > 0:
                messages[_MOST_PROBLEMS:] = [f"and {hidden} more"]
            raise InputError("\n".join(messages)) from None

    def file_and_line(self, path: str) -> str:
        """Returns the file and line of a value, or else of the section that should hold it."""
        for override in self.overridden:
            made_by_override = f"{override}.".startswith(f"{path}.") and path not in self.lines
            if made_by_override or f"{path}.".startswith(f"{override}."):
                return "--set"
        while path and path not in self.lines:
            path = path.rpartition(".")[0]
        return f"{self.source}:{self.lines[path]}" if path else self.source


def load_spec(source: SpecSource, overrides: Mapping[str, Any] = {}) -> tuple[Spec, SpecOrigin]:
    """Reads a spec, sets the overrides by their dotted paths, and checks the result."""
    if isinstance(source, Mapping):
        document, origin = _plain(dict(source)), SpecOrigin("spec", overridden=tuple(overrides))
    else:
        document, lines = _read_file(file := locate(source))
        origin = SpecOrigin(str(file), lines, tuple(overrides))
    with origin.locating():
        for path, value in overrides.items():
            assign(document, path, _plain(value))
        _anchor_paths(document, Path())
        spec = Spec.from_document(document)
        check_variations(spec)
    return spec, origin


def parse_override(text: str) -> tuple[str, Any]:
    """Splits the PATH=VALUE of `--set`, and reads the value as YAML."""
    path, equals, value = text.partition("=")
    if not (equals and path.strip()):
        raise InputError(f"--set takes PATH=VALUE, such as train.epochs=3; found '{text}'")
    path = path.strip()
    if path in ("name", *_PATHS) and value != "null":
        return path, value  # Text as typed: YAML would cut it at a # or read 007 as 7.
    return path, read_yaml(os.fsencode(value), f"--set {path}", under=path)[0]


def with_absolute_data_paths(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the data's paths absolute, for a worker or a job that has another working folder."""
    paths = {key: str(overrides[key]) for key in _DATA_PATHS if overrides.get(key)}
    return {**overrides, **{key: _for_another_process(path) for key, path in paths.items()}}


def _for_another_process(path: str) -> str:
    # A cluster may have other symbolic links, and another home folder, than this machine.
    if path.startswith("/") or (path.startswith("~") and not locate(path).exists()):
        return path
    return str(_anchored(path, Path()))


def list_examples() -> list[str]:
    """Names the example specs that ship in the package."""
    return sorted(file.stem for file in _EXAMPLES.glob("*.yaml"))


def example(name: str) -> str:
    """Returns the YAML text of an example spec."""
    if (name := name.removesuffix(".yaml")) not in list_examples():
        raise InputError(f"there is no example '{name}'; {suggest(name, list_examples())}")
    return (_EXAMPLES / f"{name}.yaml").read_text(encoding="utf-8")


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
    """Copies a value as YAML could hold it: tuples and arrays become lists, and paths text."""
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
    location = locate(path)
    if isinstance(location, Path) and not location.is_absolute():
        location = folder / str(location)
    return location.resolve() if isinstance(location, Path) else location
