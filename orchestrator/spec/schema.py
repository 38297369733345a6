"""Makes the JSON Schema of a spec as it is written, short forms included."""

import re
from typing import Any, get_args

from orchestrator.spec.base import KeyedVariant, by_tag
from orchestrator.spec.data import Augmentation, View
from orchestrator.spec.model import Layer, Repeat
from orchestrator.spec.paths import VARIABLE_USE
from orchestrator.spec.root import Spec
from orchestrator.spec.train import Optimizer, Schedule
from orchestrator.spec.tune import Distribution, Scheduler


def json_schema() -> dict[str, Any]:
    """Returns the schema with which an editor completes and checks a spec."""
    schema: dict[str, Any] = _without_discriminators(Spec.model_json_schema())
    definitions = schema["$defs"]
    for member in set(by_tag(Layer | Repeat | Augmentation | View | Distribution, "kind").values()):
        definitions[member.__name__] = _keyed(definitions[member.__name__], member)
    for member in set(by_tag(Optimizer | Schedule | Scheduler, "name").values()):
        options = definitions[member.__name__]
        options.pop("required", None)
        definitions[member.__name__] = {"anyOf": [options["properties"]["name"], options]}
    augmentations = (member.__name__ for member in get_args(Augmentation))
    for name in _sections_under(definitions, "ModelSpec", "TrainSpec", *augmentations):
        definitions[name] = _allowing_variables(definitions[name])
    definitions["ModelSpec"] = {"anyOf": [definitions["ModelSpec"], {"const": "auto"}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _sections_under(definitions: dict[str, Any], *roots: str) -> set[str]:
    found, waiting = set(roots), list(roots)
    while waiting:
        named = set(re.findall(r"#/\$defs/(\w+)", repr(definitions[waiting.pop()]))) - found
        found |= named
        waiting += named
    return found


def _allowing_variables(node: Any) -> Any:
    """Lets any option, and any item of a list, be the use of a variable."""
    if isinstance(node, list):
        return [_allowing_variables(item) for item in node]
    if not isinstance(node, dict):
        return node

    def or_variable(value: dict[str, Any]) -> dict[str, Any]:
        shown: dict[str, Any] = {
            key: value[key] for key in ("description", "default") if key in value
        }
        return {**shown, "anyOf": [value, {"type": "string", "pattern": VARIABLE_USE.pattern}]}

    node = {key: _allowing_variables(value) for key, value in node.items()}
    if "properties" in node:
        node["properties"] = {key: or_variable(each) for key, each in node["properties"].items()}
    if "items" in node:
        node["items"] = or_variable(node["items"])
    return node


def _keyed(options: dict[str, Any], member: type[KeyedVariant]) -> dict[str, Any]:
    tag = options["properties"].pop("kind")
    kinds = tag.get("enum") or [tag["const"]]
    options["required"] = [key for key in options.get("required", []) if key != "kind"]
    values = [options]
    if member.shorthand:
        values.append(options["properties"][member.shorthand])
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
    return {"anyOf": [*forms, {"enum": list(member.aliases)}] if member.aliases else forms}


def _without_discriminators(node: Any) -> Any:
    """Removes the tags that Pydantic selects on, which are not written in the YAML."""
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
