"""Finds the class names that Hugging Face's `datasets` stores with its Parquet files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from orchestrator.data.sources.packed.typed_columns import distinct_names
from orchestrator.errors import InputError

ClassNames = dict[str, list[str]]
"""The names of the labels 0, 1, 2, ... of each column that has some."""

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
# A file may be as deep as data/config/train/0000.parquet under its repository's card.
_CARD_LEVELS = 4
# Lists of labels are spelt in all these ways, by the schemas and cards of different releases.
_WRAPPERS = ("feature", "sequence", "list", "large_list", "dtype", "class_label")


def classes_in_schema(file: Path, metadata: Mapping[bytes, bytes] | None) -> ClassNames:
    """Reads the class names from a Parquet file's own metadata."""
    try:
        stored = json.loads((metadata or {}).get(b"huggingface", "{}"))
        features = stored.get("info", stored).get("features") or {}
        return {column: names for column, each in features.items() if (names := _names(each))}
    except (ValueError, AttributeError, KeyError):
        raise InputError(f"{file}: its Hugging Face metadata is damaged") from None


def find_card(file: Path) -> Path | None:
    """Returns the nearest README.md above a Parquet file, which may be its dataset card."""
    cards = (folder / "README.md" for folder in file.absolute().parents[:_CARD_LEVELS])
    return next(filter(Path.is_file, cards), None)


def classes_in_card(file: Path, columns: list[str]) -> ClassNames:
    """Reads the class names from the dataset card, if that describes a file with these columns."""
    card = find_card(file)
    if not (card and (front := _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")))):
        return {}
    if "dataset_info" not in front[1]:
        return {}
    try:
        # The base loader keeps every value as text, so a class `no` or `007` stays as it is.
        info = YAML(typ="base", pure=True).load(front[1]).get("dataset_info", [])
        configs = [
            config
            for config in (info if isinstance(info, list) else [info])
            if {feature["name"] for feature in config.get("features", ())} == set(columns)
        ]
        folders = file.absolute().relative_to(card.parent).parts
        own = [config for config in configs if config.get("config_name") in folders]
        own = own or [config for config in configs if config.get("config_name") == "default"]
        found = [
            {each["name"]: names for each in config["features"] if (names := _names(each))}
            for config in own or configs
        ]
    except (YAMLError, AttributeError, KeyError, TypeError):
        raise InputError(f"{card}: the dataset_info in its YAML header cannot be read") from None
    # Numbers are better than the names of another config.
    return found[0] if found and all(each == found[0] for each in found) else {}


def _names(feature: Any) -> list[str] | None:
    if isinstance(feature, list) and len(feature) == 1:
        return _names(feature[0])
    if not isinstance(feature, dict):
        return None
    if not (names := feature.get("names")):
        return next(filter(None, (_names(feature.get(key)) for key in _WRAPPERS)), None)
    if isinstance(names, dict):
        names = [names[str(number)] for number in range(len(names))]
    return distinct_names(list(map(str, names)))
