"""The JSON Schema of a spec as it is written, short forms included."""

import re
from typing import Any, get_args

from orchestrator.spec.base import by_tag
from orchestrator.spec.data import Augmentation, View
from orchestrator.spec.model import Activation, ActivationName, Layer
from orchestrator.spec.root import Spec
from orchestrator.spec.train import Optimizer, Schedule
from orchestrator.spec.tune import Distribution, Scheduler
from orchestrator.spec.variables import USE


def json_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _without_discriminators(Spec.model_json_schema())
    definitions = schema["$defs"]
    for member in set(by_tag(Layer | Augmentation | View | Distribution, "kind").values()):
        definitions[member.__name__] = _keyed(definitions[member.__name__], member.shorthand)
    for member in set(by_tag(Optimizer | Schedule | Scheduler, "name").values()):
        options = definitions[member.__name__]
        options.pop("required", None)
        definitions[member.__name__] = {"anyOf": [options["properties"]["name"], options]}
    definitions[Activation.__name__]["anyOf"].append({"enum": list(get_args(ActivationName))})
    for name in _sections_under(definitions, "ModelSpec", "TrainSpec", *_names(Augmentation)):
        definitions[name] = _allowing_variables(definitions[name])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _names(union: Any) -> list[str]:
    return [member.__name__ for member in get_args(union)]


def _sections_under(definitions: dict[str, Any], *roots: str) -> set[str]:
    found, waiting = set(roots), list(roots)
    while waiting:
        named = set(re.findall(r"#/\$defs/(\w+)", repr(definitions[waiting.pop()]))) - found
        found |= named
        waiting += named
    return found


def _allowing_variables(node: Any) -> Any:
    """Any option, and any item of a list, may be a variable's name."""
    if isinstance(node, list):
        return [_allowing_variables(item) for item in node]
    if not isinstance(node, dict):
        return node

    def or_variable(value: dict[str, Any]) -> dict[str, Any]:
        shown: dict[str, Any] = {
            key: value[key] for key in ("description", "default") if key in value
        }
        return {**shown, "anyOf": [value, {"type": "string", "pattern": USE.pattern}]}

    node = {key: _allowing_variables(value) for key, value in node.items()}
    if "properties" in node:
        node["properties"] = {key: or_variable(each) for key, each in node["properties"].items()}
    if "items" in node:
        node["items"] = or_variable(node["items"])
    return node


def _keyed(options: dict[str, Any], shorthand: str | None) -> dict[str, Any]:
    tag = options["properties"].pop("kind")
    kinds = tag.get("enum") or [tag["const"]]
    options["required"] = [key for key in options.get("required", []) if key != "kind"]
    values = [options]
    if shorthand:
        values.append(options["properties"][shorthand])
    forms: list[dict[str, Any]] = []
    if not options["required"]:
        values.append({"type": "null"})
        forms.append({"enum": kinds})
    forms += [
        {
            "type": "object",
            "properties": {kind: {"anyOf": values}},
            "required": [kind],
            "additionalProperties": False,
        }
        for kind in kinds
    ]
    return {"anyOf": forms}


def _without_discriminators(node: Any) -> Any:
    """The tags that Pydantic selects on are not written in the YAML."""
    if isinstance(node, list):
        return [_without_discriminators(item) for item in node]
    if not isinstance(node, dict):
        return node
    renamed = {"oneOf": "anyOf", "le": "maximum"}
    return {
        renamed.get(key, key): _without_discriminators(value)
        for key, value in node.items()
        if key != "discriminator"
    }
