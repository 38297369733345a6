"""Values that are named once under `vars`, and used as `$name` or `2 * $name`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.errors import SpecError
from orchestrator.spec.base import suggest

_FACTOR = r"(\d+(?:\.\d+)?)"
USE = re.compile(rf"^(?:{_FACTOR} *\* *)?\$(\w+)(?: *\* *{_FACTOR})?$")


def find_uses(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Each path in a part of a document that uses a variable, with the text that does."""
    if isinstance(value, str) and USE.match(value):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_uses(item, f"{path}.{key}")


def name_in(use: str) -> str:
    return USE.findall(use)[0][1]  # type: ignore[no-any-return]


def evaluate(use: str, variables: Mapping[str, Any], path: str) -> Any:
    ((before, name, after),) = USE.findall(use)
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
