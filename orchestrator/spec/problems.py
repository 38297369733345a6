"""Pydantic's validation errors, retold in the paths and words of the user's own YAML."""

import ast
import re
import reprlib
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.errors import InputError, SpecError
from orchestrator.spec.base import suggest

_EXPECTED = {
    "model_type": "a mapping of keys to values",
    "dict_type": "a mapping of keys to values",
    "list_type": "a list",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "too_short": "a length of at least {min_length}",
    "too_long": "a length of at most {max_length}",
    "string_too_short": "text that is not empty",
    "string_too_long": "at most {max_length} characters",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "at least {ge:,g}",
    "less_than": "a number below {lt:g}",
    "less_than_equal": "at most {le:,g}",
    "literal_error": "{expected}",
}


class InvalidSpecError(InputError):
    """All that is wrong with one document."""

    def __init__(self, problems: list[SpecError]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))


def describe(error: ValidationError, document: Any) -> list[SpecError]:
    # A value that fits no member of a union has one error for each member.
    alternatives: dict[str, list[ErrorDetails]] = {}
    problems = []
    for details in error.errors():
        location = list(details["loc"])
        if details["type"] == "missing":
            message = f"the key '{location.pop()}' is missing"
        elif details["type"] == "spec":
            message = details["msg"]
            if key := details["ctx"]["key"]:
                location += [key, *key.split(".")] if "." in key else [key]
        else:
            alternatives.setdefault(_written_path(location, document), []).append(details)
            continue
        problems.append(SpecError(_written_path(location, document), message))
    return problems + [SpecError(path, _mismatch(group)) for path, group in alternatives.items()]


def _written_path(location: list[int | str], document: Any) -> str:
    """Drops the steps that are not in the document: union tags and implied options."""
    steps = []
    for step in location:
        in_list = isinstance(document, list) and isinstance(step, int)
        if in_list or (isinstance(document, dict) and step in document):
            steps.append(str(step))
            document = document[step]
    return ".".join(steps)


def _mismatch(errors: list[ErrorDetails]) -> str:
    value = errors[0]["input"]
    names = [
        ast.literal_eval(quoted)
        for error in errors
        if error["type"] == "literal_error"
        for quoted in re.findall("'.*?'", error["ctx"]["expected"])
    ]
    if isinstance(value, str) and len(names) > 1:
        return f"unknown name {reprlib.repr(value)}; {suggest(value, names)}"
    expected = dict.fromkeys(
        _EXPECTED[error["type"]].format(**error.get("ctx", {}))
        if error["type"] in _EXPECTED
        else error["msg"].removeprefix("Input should be ")
        for error in errors
    )
    found = "nothing" if value is None else reprlib.repr(value)
    if isinstance(value, str):
        found = f"the text {found}"
    return f"expected {' or '.join(expected)}, found {found}"
