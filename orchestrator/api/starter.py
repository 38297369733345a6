"""Makes a default spec for data that is submitted without one, and writes it for `init`."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.data.cache import USUAL_SIDE
from orchestrator.data.decoding import plan_decoding, survey
from orchestrator.data.images import SourceContents
from orchestrator.data.labels import find_classes
from orchestrator.data.numeric_labels import MeasurementsError
from orchestrator.data.sources.kinds import guess_data
from orchestrator.data.sources.reading import read_own
from orchestrator.errors import InputError
from orchestrator.reporting.plan import describe_outputs
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.data import is_imbalanced
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.loading import SpecOrigin, load_spec
from orchestrator.spec.paths import assign
from orchestrator.spec.root import Spec
from orchestrator.spec.yaml_text import write_yaml
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location

_FEW_IMAGES = 1_000


def starter_spec(source: Path, overrides: Mapping[str, Any]) -> tuple[Spec, SpecOrigin]:
    """Returns the spec that `init` would write, named after the data."""
    document, _ = _starter(source, overrides)
    return load_spec({"name": _name_of(source)[:100], **document}, overrides)


def write_starter(source: Location, overrides: Mapping[str, Any], out: Location | None) -> Path:
    """Surveys the data, writes a spec for it that is known to be valid, and returns its path."""
    if not isinstance(source, Path) or not isinstance(out, Path | None):
        raise InputError(
            "init works on local files; write data.path: s3://... into the spec afterwards"
        )
    file = out or Path(f"{_name_of(source)}.yaml")
    if file.exists():
        raise InputError(f"{file} is already there; name another file with --out")
    document, contents = _starter(source, overrides)
    checked, origin = load_spec(document, overrides)
    with origin.locating():
        classes = find_classes(contents, str(source))
        shape, _ = plan_decoding(contents, survey(contents.parts), checked.data, USUAL_SIDE)
    for path, value in overrides.items():
        assign(document, path, value)
    for key in (key for key in (*DATA_PATHS, "leave_out") if key in document["data"]):
        document["data"][key] = os.path.relpath(getattr(checked.data, key), file.parent.resolve())
    if checked.model.from_run:
        document["model"]["from_run"] = os.path.relpath(
            checked.model.from_run, file.parent.resolve()
        )
    about = f"{len(contents.labels('train')):,} training images of {format_shape(shape)}"
    outputs = describe_outputs(contents.task, classes)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, f"# A start for {about}, with {outputs}.\n{write_yaml(document)}")
    return file


def _name_of(source: Path) -> str:
    return source.resolve().name.partition(".")[0] or "spec"


def _starter(source: Path, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], SourceContents]:
    """Returns the spec without its overrides, and what the source holds."""
    document: dict[str, Any] = {"data": guess_data(source), "model": "auto"}
    spec, origin = load_spec(document, overrides)
    with origin.locating():
        try:
            contents = read_own(spec.data, task=spec.task)
        except MeasurementsError:
            contents = read_own(spec.data, task="regression")
    if contents.task != "multiclass":
        document = {"task": contents.task} | document
    counts = Counter(contents.labels("train"))
    if counts.total() < _FEW_IMAGES:
        document["data"] |= {"validation": 0.15, "test_share": 0.15}
    if contents.task == "multiclass" and counts and is_imbalanced(counts.values()):
        document["train"] = {"class_weights": "balanced", "metric": "balanced_accuracy"}
    return document, contents
