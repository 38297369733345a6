"""Writes a first spec for some data, with a recipe that suits its size and shape."""

import os
from collections import Counter
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orchestrator.data.cache import USUAL_SIDE
from orchestrator.data.decoding import plan_decoding, survey
from orchestrator.data.labels import find_classes
from orchestrator.data.sources.reading import guess_data, read_own
from orchestrator.errors import InputError
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.data import is_imbalanced
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.loading import load_spec
from orchestrator.spec.model import Shape
from orchestrator.spec.paths import assign
from orchestrator.spec.yaml_text import write_yaml
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location

_SMALL_SIDE = 48
_ENOUGH_FROM_SCRATCH = 5_000
_FEW_IMAGES = 1_000


def write_starter(source: Location, overrides: Mapping[str, Any], out: Location | None) -> Path:
    """Surveys the data, writes a spec for it that is known to be valid, and returns its path."""
    if not isinstance(source, Path) or not isinstance(out, Path | None):
        raise InputError(
            "init works on local files; write data.path: s3://... into the spec afterwards"
        )
    name = source.resolve().name.partition(".")[0] or "spec"
    file = out or Path(f"{name}.yaml")
    if file.exists():
        raise InputError(f"{file} is already there; name another file with --out")
    data_overrides = {path: value for path, value in overrides.items() if path.startswith("data.")}
    placeholder = {"data": guess_data(source), "model": {"layers": [{"dense": "classes"}]}}
    spec, origin = load_spec(placeholder, data_overrides)
    with origin.locating():
        contents = read_own(spec.data)
        classes = find_classes(contents, str(source))
        shape, _ = plan_decoding(contents, survey(contents.parts), spec.data, USUAL_SIDE)
    counts = Counter(contents.labels("train"))

    document = _recipe(shape, counts)
    document["data"] = placeholder["data"] | document["data"]
    for path, value in overrides.items():
        assign(document, path, value)
    checked, _ = load_spec(document)
    for key in (key for key in DATA_PATHS if key in document["data"]):
        document["data"][key] = os.path.relpath(getattr(checked.data, key), file.parent.resolve())
    about = f"{counts.total():,} training images of {format_shape(shape)}"
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, f"# A start for {about}, in {len(classes)} classes.\n{write_yaml(document)}")
    return file


def _recipe(shape: Shape, counts: Counter[str]) -> dict[str, Any]:
    images, is_small = counts.total(), max(shape[1:]) <= _SMALL_SIDE
    from_scratch = is_small and (images >= _ENOUGH_FROM_SCRATCH or min(shape[1:]) < 16)
    recipe = (_from_scratch if from_scratch else _fine_tuning)(shape, images)
    recipe["train"]["label_smoothing"] = 0.1
    if images < _FEW_IMAGES:
        recipe["data"] |= {"validation": 0.15, "test_share": 0.15}
    if is_imbalanced(counts.values()):
        recipe["train"] |= {"class_weights": "balanced", "metric": "balanced_accuracy"}
    return recipe


def _from_scratch(shape: Shape, images: int) -> dict[str, Any]:
    layers: list[Any] = []
    for stage in range(max(1, min(3, min(shape[1:]).bit_length() - 2))):
        conv = {"filters": 32 << stage, "padding": "same", "batch_norm": True, "activation": "relu"}
        layers += [{"conv": conv}] * (2 if stage else 1)
        layers.append({"max_pool": {"size": 2, "padding": "same"}})
    return {
        "data": {"augment": [{"translate": 0.07}]},
        "model": {"layers": [*layers, {"dense": "classes"}]},
        "train": {
            "epochs": min(max(round(400_000 / images), 5), 30),
            "batch_size": 128 if images >= _ENOUGH_FROM_SCRATCH else 32,
            "optimizer": {"name": "muon", "lr": 0.01},
            "schedule": "linear",
        },
    }


def _fine_tuning(shape: Shape, images: int) -> dict[str, Any]:
    channels, side = shape[0], max(shape[1:])
    model = {
        "backbone": "timm/resnet18.a1_in1k" if find_spec("timm") else "resnet18",
        "freeze_epochs": 1,
    }
    if side < USUAL_SIDE:
        # The backbone shrinks its input 32 times, so small pictures are enlarged.
        model["input_size"] = min(max(round(side / 32) * 32, 96), USUAL_SIDE)
    # Only colour pictures of some size are taken for photographs; a flip would spoil a character.
    is_photo = channels == 3 and side > _SMALL_SIDE
    augment = [{"crop": 0.5}, "flip", {"jitter": 0.2}] if is_photo else [{"translate": 0.07}]
    return {
        "data": {"augment": augment},
        "model": model,
        "train": {
            "epochs": min(max(round(20_000 / images), 5), 15),
            "batch_size": 32 if images < 20_000 else 128,
            "optimizer": {"name": "adamw", "lr": 1e-3},
        },
    }
