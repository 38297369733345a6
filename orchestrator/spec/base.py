"""Holds the base classes of a spec's sections, and rewords Pydantic's errors for its author."""

import ast
import difflib
import re
import reprlib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from orchestrator.errors import InputError, SpecError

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
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def _whole(value: Any) -> Any:
    """YAML reads `1e3` as a float, though it is a fine way to write a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _read_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"(\d+(\.\d+)? *(s|min|m|h) *)+", value):
        raise problem(f"expected a time such as 90s, 10m or 1h30m, found '{value}'")
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+) *([a-z]+)", value))


Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
# A tighter bound goes in another `Annotated`; this one would override that of a default's `Field`.
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Duration = Annotated[
    Annotated[Positive, Field(le=10**9)],
    BeforeValidator(_read_duration, json_schema_input_type=float | str),
]


def option(default: Any, description: str, **limits: Any) -> Any:
    """Declares a key with a default, and the description that the JSON Schema gives to editors."""
    return Field(default, description=description, **limits)


def suggest(word: object, names: Iterable[str]) -> str:
    """Returns a hint for an unknown word: the nearest of the names, or else all of them."""
    names = list(names)
    spellings = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(str(word).lower(), spellings, n=1):
        return f"did you mean '{spellings[nearest[0]]}'?"
    return f"choose from {', '.join(names)}" if names else "it takes no options"


def problem(message: str, key: str | None = None) -> PydanticCustomError:
    """Makes a validation error in our own words. `key` points inside the section at hand."""
    return PydanticCustomError("spec", "{message}", {"key": key, "message": message})


class Section(BaseModel):
    """A mapping in the spec. It is immutable, and refuses unknown keys and wrong types."""

    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        """Runs first, so that a misspelt key is not also reported as a missing one."""
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise problem(cls._unknown_key(key, value), str(key))
        return value

    @classmethod
    def _unknown_key(cls, key: str, section: dict[str, Any]) -> str:
        return f"unknown key; {suggest(key, (k for k in cls.model_fields if k != 'kind'))}"


class KeyedVariant(Section):
    """A variant written under its kind: `flatten`, `dropout: 0.2` or `conv: {filters: 8}`."""

    kind: str
    shorthand: ClassVar[str | None] = None
    """The option that a bare value stands for."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """The values of that option that may stand alone, as `relu` does for `activation: relu`."""

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> Any:
        options = dump(self)
        # Pydantic calls this twice for a recursive model whose schema it happened to build first.
        if list(options) == [self.kind]:
            return options
        options.pop("kind", None)
        if list(options) == [self.shorthand]:
            return {self.kind: options[self.shorthand]}
        return {self.kind: options} if options else self.kind


class NamedVariant(Section):
    """A variant written with its name: `adam` or `{name: adam, lr: 1e-3}`."""

    name: str

    @classmethod
    def _unknown_key(cls, key: str, section: dict[str, Any]) -> str:
        return f"not an option of {section['name']}; {suggest(key, cls.model_fields)}"


def by_tag(union: Any, tag: str) -> dict[str, Any]:
    """Maps each spelling of the field `tag` to the member of the union that it selects."""
    return {
        spelling: member
        for member in get_args(union)
        for spelling in get_args(member.model_fields[tag].annotation)
    }


def one_of(union: Any, noun: str, default: str | None = None) -> tuple[Any, ...]:
    """Returns the `Annotated` metadata that reads every spelling of a union's members.

    `NamedVariant` members need the `default` name, and `KeyedVariant` ones have none.
    """
    if default is None:
        return Field(discriminator="kind"), BeforeValidator(lambda x: _read_keyed(x, union, noun))
    read = BeforeValidator(lambda value: _read_named(value, union, noun, default))
    return Field(discriminator="name"), read


def _read_keyed(value: Any, union: Any, noun: str) -> Any:
    """Rewrites any spelling of a `KeyedVariant` variant as one mapping, tagged with its kind."""
    if isinstance(value, KeyedVariant):
        return value
    members = by_tag(union, "kind")
    aliases = {alias: kind for kind, member in members.items() for alias in member.aliases}
    if isinstance(value, str):
        value = {aliases[value]: value} if value in aliases else {value: None}
    if not isinstance(value, dict) or not value:
        raise problem(f"expected a {noun}, as a name or as `name: options`")
    kind, *others = value
    if kind not in members:
        hint = suggest(kind, [*members, *(alias for alias in aliases if alias != kind)])
        raise problem(f"unknown {noun} '{kind}'; {hint}", str(kind))
    if others:
        raise problem(f"indent this under '{kind}', or make it a {noun} of its own", str(others[0]))
    options, shorthand = value[kind], members[kind].shorthand
    if options is None:
        options = {}
    elif not isinstance(options, dict):
        if shorthand is None:
            raise problem("takes no value", kind)
        options = {shorthand: options}
    if "kind" in options:
        raise problem(members[kind]._unknown_key("kind", options), f"{kind}.kind")
    return {**options, "kind": kind}


def _read_named(value: Any, union: Any, noun: str, default: str) -> Any:
    """Rewrites any spelling of a `NamedVariant` variant as one mapping that holds its name."""
    if isinstance(value, NamedVariant):
        return value
    options = {"name": default, **value} if isinstance(value, dict) else {"name": value}
    name, names = options["name"], list(by_tag(union, "name"))
    if name not in names:
        raise problem(f"unknown {noun} '{name}'; {suggest(name, names)}", "name")
    return options


class SpecProblemsError(InputError):
    """Holds every problem that was found in one document."""

    def __init__(self, problems: list[SpecError]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))

    @classmethod
    def from_pydantic(cls, error: ValidationError, document: Any) -> Self:
        """Restates Pydantic's errors with the paths that are written in the document."""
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
        problems += [SpecError(path, _mismatch(group)) for path, group in alternatives.items()]
        return cls(problems)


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
