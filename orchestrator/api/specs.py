"""Writes a first spec, and loads the spec that `check` or `submit` is about to use."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from orchestrator.api.runs import PathOrUrl
from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.trust import comes_from_a_run, require_trusted, trust
from orchestrator.spec.loading import SpecOrigin, SpecSource, load_spec
from orchestrator.spec.root import Spec
from orchestrator.spec.schema import json_schema
from orchestrator.spec.yaml_text import MAX_BYTES, read_yaml
from orchestrator.storage.locations import Location, locate

_DATA_SECTION = re.compile(rb'"data"\s*:\s*\{|^data:', re.MULTILINE)


def init(
    data: PathOrUrl, *, overrides: Mapping[str, Any] = {}, out: PathOrUrl | None = None
) -> Path:
    """Writes a first spec that suits your own data, and returns the path of that YAML file.

    Args:
        data: A local folder, a table, an archive, WebDataset shards, or a Parquet, npz or IDX file.
        overrides: Values to put into the spec, by dotted path, such as `{"train.epochs": 5}`.
        out: The file to write, which must not exist. By default it is named after the data.
    """
    from orchestrator.api.starter import write_starter

    return write_starter(locate(data), overrides, locate(out) if out else None)


def schema() -> dict[str, Any]:
    """Returns the JSON Schema of a spec, with which editors can check and complete one."""
    return json_schema()


def load_trusted_spec(
    source: SpecSource, overrides: Mapping[str, Any], trust_code: bool
) -> tuple[Spec, SpecOrigin]:
    """Loads a spec or makes one for data, and fills in the defaults that suit its network.

    It is refused if it would execute code from a run that is not trusted.
    """
    from orchestrator.workflows.defaults import with_defaults

    spec, origin = load_spec_or_data(source, overrides)
    stated_module = spec.model.module
    with origin.locating():
        spec = with_defaults(spec)
    if trust_code:
        trust([spec.model])
    elif spec.model.module != stated_module or comes_from_a_run(spec.model, origin):
        require_trusted([spec.model])
    return spec, origin


def load_spec_or_data(source: SpecSource, overrides: Mapping[str, Any]) -> tuple[Spec, SpecOrigin]:
    """Loads a spec or, given the path of data, makes the one that `init` would write."""
    if not isinstance(source, Mapping) and _is_data(path := locate(source)):
        from orchestrator.api.starter import starter_spec

        return starter_spec(path, overrides)
    return load_spec(source, overrides)


def _is_data(path: Location) -> TypeGuard[Path]:
    if not isinstance(path, Path) or (path.suffix in (".yaml", ".yml") and not path.is_dir()):
        return False
    if not path.exists():
        return False  # Reading it as a spec says so, without loading NumPy.
    from orchestrator.data.sources.detection import kind_of_file

    if RunFolder(path).manifest_file.exists():
        raise InputError(f"{path} is a run; resume it, or submit the spec.yaml in it")
    return path.is_dir() or (bool(kind_of_file(path)) and not _is_spec_text(path))


def _is_spec_text(path: Path) -> bool:
    """A JSON or text file may be a spec or a table of labels, so its content decides."""
    if path.suffix.lower() not in (".json", ".txt") or path.stat().st_size > MAX_BYTES:
        return False
    try:
        document, _ = read_yaml(text := path.read_bytes(), str(path))
    except OSError:
        return True  # Reading it as a spec says why it cannot be read.
    except InputError:
        return bool(_DATA_SECTION.search(text))  # A spec with a syntax error.
    if not isinstance(document, dict) or isinstance(document.get("data"), list):
        return False
    return not document or not {"data", "model"}.isdisjoint(document)
