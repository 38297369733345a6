"""Reads YAML 1.2 as plain data, with the line of every value, and writes it back."""

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from orchestrator.errors import InputError

MAX_BYTES = 100_000
MAX_VALUES = 50_000
MAX_DEPTH = 48
# In an indent or after a key, it looks like a space but makes YAML read something else.
_NO_BREAK_SPACE = re.compile(rb"^[ -]*(?:[\w.]+:)?\xc2\xa0", re.MULTILINE)
_MERGE = "tag:yaml.org,2002:merge"
_TEXT = "tag:yaml.org,2002:str"
# These values are names, which YAML would change by reading 2024_05, 007 or 1.10 as a number.
_NAMES = re.compile(
    r"name|model\.module|train\.operating_point\.label"
    r"|data\.(\w*path|picture_folder|leave_out|layout|label_(file|pattern)|\w+_column)"
    r"|data\.(exclude|class_names|label_column)\..+"
)
_KEYWORDS = re.compile(r"data\.(group|split)_column=(false|False)|.*=(null|~|)")
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"


def read_yaml(text: bytes, source: str, under: str = "") -> tuple[Any, dict[str, int]]:
    """Returns the data, and the line on which each dotted path is written.

    `under` is the dotted path of the text, if that is only a part of a spec.
    """
    if len(text) > MAX_BYTES:
        raise InputError(f"{source}: a spec may have at most {MAX_BYTES:,} bytes")
    if pasted := _NO_BREAK_SPACE.search(text):
        line = text.count(b"\n", 0, pasted.end()) + 1
        raise InputError(f"{source}:{line}: a no-break space, as web pages use; retype the spaces")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH * 2
    try:
        root = yaml.compose(text)
        if root is None:
            return None, {}
        located = list(islice(_walk(root, under and f"{under}.", 0), MAX_VALUES + 1))
        if len(located) > MAX_VALUES:
            raise InputError(f"{source}: the aliases expand to more than {MAX_VALUES:,} values")
        data = yaml.constructor.construct_document(root)
        # Through JSON, so that aliases become copies and dates and keys become text.
        return json.loads(json.dumps(data, default=str)), dict(located)
    except MarkedYAMLError as error:
        raise InputError(_syntax_message(error, source)) from None
    except (YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{source}: not a YAML text: {str(error).splitlines()[0]}") from None


def write_yaml(data: Any) -> str:
    """Returns plain data as YAML, with its keys in their order and without aliases."""
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.representer.ignore_aliases = lambda _: True
    yaml.width = 1000
    yaml.indent(sequence=4, offset=2)
    yaml.dump(data, text := io.StringIO())
    return text.getvalue()


def _walk(node: Node, prefix: str, depth: int) -> Iterator[tuple[str, int]]:
    """Yields each path with its line, merged keys before the keys that override them.

    On the way, it marks keys and names as text, so that they stay as they were written.
    """
    if depth > MAX_DEPTH:
        raise MarkedYAMLError(problem=_TOO_DEEP, problem_mark=node.start_mark)
    if isinstance(node, ScalarNode):
        if _NAMES.fullmatch(path := prefix[:-1]) and not _KEYWORDS.fullmatch(
            f"{path}={node.value}"
        ):
            node.tag = _TEXT
    elif isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            yield f"{prefix}{index}", item.start_mark.line + 1
            yield from _walk(item, f"{prefix}{index}.", depth + 1)
    elif isinstance(node, MappingNode):
        lines: dict[str, int] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _MERGE):
            name = str(key.value)
            # The parser's own check misses mappings that also hold a merge.
            if name in lines:
                problem = f"'{prefix}{name}' is written twice, first on line {lines[name]}"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[name] = key.start_mark.line + 1
            yield prefix + name, lines[name]
            if key.tag != _MERGE:
                key.tag = _TEXT if isinstance(key, ScalarNode) else key.tag
                yield from _walk(value, f"{prefix}{name}.", depth + 1)
                continue
            for merged in reversed(value.value) if isinstance(value, SequenceNode) else [value]:
                yield from _walk(merged, prefix, depth + 1)


def _syntax_message(error: MarkedYAMLError, source: str) -> str:
    problem = str(error.problem)
    if problem.startswith("maximum depth"):
        problem = _TOO_DEEP
    elif "'\\t'" in problem:
        problem = "YAML is indented with spaces, not tabs"
    elif error.context and error.context_mark:
        problem += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return f"{source}:{error.problem_mark.line + 1}: {problem}"
