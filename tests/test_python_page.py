"""The signatures in docs/python.md are the real ones, and none is missing."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
from helpers import ROOT

import orchestrator

PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
# A table row documents a function or a method if its first cell is `name(parameters)`.
DOCUMENTED = re.findall(r"^\| `([\w.]+)(\(.*?\))` \|", PAGE, re.MULTILINE)


def plain_signature(function):
    """Returns the signature as the page writes it: without `self` and without annotations."""
    parameters = [
        each.replace(
            annotation=each.empty,
            default=str(each.default) if isinstance(each.default, Path) else each.default,
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


@pytest.mark.parametrize(("name", "parameters"), DOCUMENTED, ids=[name for name, _ in DOCUMENTED])
def test_a_documented_signature_is_the_real_one(name, parameters):
    assert parameters == plain_signature(attrgetter(name)(orchestrator))


def test_every_public_function_and_method_is_documented_once():
    functions = [
        name for name in orchestrator.__all__ if inspect.isfunction(getattr(orchestrator, name))
    ]
    methods = [
        f"{owner.__name__}.{name}"
        for owner in (orchestrator.Run, orchestrator.Sweep, orchestrator.Job)
        for name, _ in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    ]
    assert sorted(name for name, _ in DOCUMENTED) == sorted(functions + methods)
