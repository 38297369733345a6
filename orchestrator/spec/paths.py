"""Works on a spec as plain data: values by their dotted paths, and uses of `$variables`."""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from orchestrator.errors import SpecError
from orchestrator.spec.base import by_tag, suggest
from orchestrator.spec.data import Augmentation, View
from orchestrator.spec.loggers import TrackerSpec
from orchestrator.spec.model import Layer, Repeat

_SHORTHANDS = {
    **{
        kind: member.shorthand
        for kind, member in by_tag(
            Layer | Repeat | Augmentation | View | TrackerSpec, "kind"
        ).items()
    },
    **dict.fromkeys(("optimizer", "schedule", "scheduler"), "name"),
}
_SPACE = "tune.space."
_FACTOR = r"(\d+(?:\.\d+)?)"
VARIABLE_USE = re.compile(rf"^(?:{_FACTOR} *\* *)?\$(\w+)(?: *\* *{_FACTOR})?$")


def assign(document: dict[str, Any], path: str, value: Any, *, must_exist: bool = False) -> None:
    """Sets one value in place, however briefly the values around it were written."""
    holder, key = _locate(document, path, must_exist)
    old, new = holder[key], deepcopy(value)
    # A bare value sets the option that it stands for, and keeps the other options.
    if (option := _SHORTHANDS.get(key)) and isinstance(old, dict):
        new = new if isinstance(new, dict | None) else {**old, option: new}
    holder[key] = new


def look_up(document: dict[str, Any], path: str, *, bare: bool = False) -> Any:
    """Returns one value. With `bare`, a variant gives only the option that a bare value sets."""
    holder, key = _locate(deepcopy(document), path, must_exist=True)
    value, option = holder[key], _SHORTHANDS.get(key)
    return value[option] if bare and option and isinstance(value, dict) else value


def _locate(document: dict[str, Any], path: str, must_exist: bool) -> tuple[Any, Any]:
    """Returns the list or mapping that holds the path's value, and its key there."""
    # The keys of a search space are themselves dotted paths.
    steps = ["tune", "space", path[len(_SPACE) :]] if path.startswith(_SPACE) else path.split(".")
    holder: Any = document
    for depth, step in enumerate(steps):
        where = ".".join(steps[:depth]) or "the spec"
        key: int | str = step
        if isinstance(holder, list):
            if not (step.isdecimal() and int(step) < len(holder)):
                raise SpecError(path, f"{where} is a list of {len(holder)}, counted from 0")
            key = int(step)
        elif not isinstance(holder, dict):
            raise SpecError(path, f"{where} is a single value, with no '{step}' inside")
        elif step not in holder:
            is_list_item = depth > 0 and steps[depth - 1].isdecimal()
            if must_exist or is_list_item:
                hint = (
                    f"it is '{next(iter(holder), '')}'" if is_list_item else suggest(step, holder)
                )
                raise SpecError(path, f"{where} has no '{step}'; {hint}")
            holder[step] = None
        if depth + 1 < len(steps):
            holder = _step_into(holder, key, steps[depth + 1])
    return holder, key


def _step_into(holder: Any, key: int | str, next_step: str) -> Any:
    """Spells a value out in its long form, so that a path can go on inside it."""
    value, option = holder[key], _SHORTHANDS.get(str(key))
    if value is None or (key == "model" and value == "auto"):
        holder[key] = {}
    elif isinstance(key, int) and isinstance(value, str):
        holder[key] = {value: None} if value in _SHORTHANDS else {"activation": value}
    elif option and next_step.isdecimal():
        return value.get(option, value) if isinstance(value, dict) else value
    elif option and not isinstance(value, dict):
        holder[key] = {option: value}
    return holder[key]


def find_variables(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yields each path in a part of a document that uses a variable, with the text there."""
    if isinstance(value, str) and VARIABLE_USE.match(value):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_variables(item, f"{path}.{key}")


def variable_name(use: str) -> str:
    """Returns `width` for `2 * $width`."""
    return VARIABLE_USE.findall(use)[0][1]  # type: ignore[no-any-return]


def evaluate_variable(use: str, variables: Mapping[str, Any], path: str) -> Any:
    """Returns the value that `$name` or `2 * $name` stands for."""
    ((before, name, after),) = VARIABLE_USE.findall(use)
    if name not in variables:
        hint = suggest(name, variables) if variables else "name it under `vars`"
        raise SpecError(path, f"there is no variable '{name}'; {hint}")
    value = variables[name]
    if not (before or after):
        return value
    if type(value) not in (int, float):
        raise SpecError(path, f"${name} is not a number, so it cannot be multiplied")
    product = value * float(before or 1) * float(after or 1)
    return round(product) if isinstance(value, int) and abs(product) >= 1 else product
