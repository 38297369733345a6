"""Writes a first spec, and loads the spec that `check` or `submit` is about to use."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard, cast

from orchestrator.api.runs import PathOrUrl
from orchestrator.errors import InputError
from orchestrator.runs.folder import SWEEP_FILE, RunFolder
from orchestrator.runs.trust import comes_from_a_run, require_trusted, trust
from orchestrator.spec.loading import SpecOrigin, SpecSource, load_spec
from orchestrator.spec.root import Spec
from orchestrator.spec.schema import json_schema
from orchestrator.spec.yaml_text import MAX_BYTES, read_yaml
from orchestrator.storage.locations import Location, RemotePath, locate

_DATA_SECTION = re.compile(rb'"data"\s*:\s*\{|^data:', re.MULTILINE)
# A key of the top level, which may follow a byte order mark or a quote.
_SPEC_SECTION = re.compile(rb"^[^\w\s#-]{0,4}(data|model)\W?\s*:", re.MULTILINE)
_YAML_SUFFIXES = (".yaml", ".yml")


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


def load_trusted_specs(
    sources: SpecSource | Sequence[SpecSource], overrides: Mapping[str, Any], trust_code: bool
) -> tuple[list[tuple[Spec, SpecOrigin]], bool]:
    """Loads one or several specs, and tells whether they make a sweep.

    A folder of specs stands for all of those in it. A list or a folder makes a sweep even if it has
    only one spec, so that a script always gets the same type of result.
    """
    is_sweep = not _is_one(sources)
    if not (listed := cast("list[SpecSource]", sources if is_sweep else [sources])):
        raise InputError("there are no specs to submit; name at least one")
    files: list[SpecSource] = []
    for source in listed:
        in_folder = _specs_in(source)
        files += in_folder or [source]
        is_sweep |= bool(in_folder)
    specs = [load_trusted_spec(each, overrides, trust_code) for each in files]
    return specs, is_sweep or len(specs[0][0].variations()) > 1


def _is_one(sources: SpecSource | Sequence[SpecSource]) -> bool:
    """Tells whether this is a single path or mapping, and not a list of them."""
    return isinstance(sources, str | os.PathLike | RemotePath | Mapping)


def _specs_in(source: SpecSource) -> list[Path]:
    """Lists the specs in a folder, or none if it is a dataset, even one that holds its own spec."""
    if isinstance(source, Mapping) or not isinstance(folder := locate(source), Path):
        return []
    if (folder / SWEEP_FILE).exists():
        raise InputError(f"{folder} is a sweep; resume it")
    if RunFolder(folder).manifest_file.exists():
        return []
    files = (each for each in sorted(folder.glob("[!.]*.y*ml")) if each.suffix in _YAML_SUFFIXES)
    sections = {f: set(_SPEC_SECTION.findall(_start_of(f))) for f in files if f.is_file()}
    if {b"data", b"model"} not in sections.values():
        return []
    # Beside a complete spec, a file with only one of the two sections counts as a faulty spec.
    specs = [file for file, found in sections.items() if found]
    return [] if any(_reads_its_own_folder(each) for each in specs) else specs


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(MAX_BYTES).replace(b"\0", b"")  # UTF-16 then reads as ASCII.


def _reads_its_own_folder(file: Path) -> bool:
    with suppress(InputError):
        return load_spec(file)[0].data.path == str(file.parent.resolve())
    return False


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
    if not isinstance(path, Path) or (path.suffix in _YAML_SUFFIXES and not path.is_dir()):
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
