"""Setting a value by its dotted path, as `--set` and searches do."""

from copy import deepcopy
from typing import Any

from orchestrator.errors import SpecError
from orchestrator.spec.base import by_tag, suggest
from orchestrator.spec.data import Augmentation, View
from orchestrator.spec.model import Layer

_SHORTHANDS = {
    **{
        kind: member.shorthand
        for kind, member in by_tag(Layer | Augmentation | View, "kind").items()
    },
    **dict.fromkeys(("optimizer", "schedule", "scheduler"), "name"),
}
_SPACE = "tune.space."


def assign(document: dict[str, Any], path: str, value: Any, *, must_exist: bool = False) -> None:
    """Sets one value in place, however briefly the values around it were written."""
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
        if depth + 1 == len(steps):
            holder[key] = _replaced(holder[key], step, deepcopy(value))
        else:
            holder[key] = _spelt_out(holder[key], step, steps[depth + 1])
            holder = holder[key]


def _spelt_out(value: Any, key: str, next_key: str) -> Any:
    """The long form of a value, so that a path can step into it."""
    if value is None:
        return [] if next_key.isdecimal() and key != "class_weights" else {}
    if key.isdecimal() and isinstance(value, str):
        return {value: None} if value in _SHORTHANDS else {"activation": value}
    if _SHORTHANDS.get(key) and not isinstance(value, dict) and not next_key.isdecimal():
        return {_SHORTHANDS[key]: value}
    return value


def _replaced(old: Any, key: str, new: Any) -> Any:
    """A bare value sets the option that it stands for, and keeps the other options."""
    if _SHORTHANDS.get(key) and isinstance(old, dict) and not isinstance(new, dict | None):
        return {**old, _SHORTHANDS[key]: new}
    return new
