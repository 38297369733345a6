"""Defines the errors that are shown without a traceback, and helps to word their messages."""

import shlex
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

_MAX_NAMED = 3
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n")}, "?")
_LINE_BREAKS = dict.fromkeys(map(ord, "\n\u2028\u2029"), "?")


class OrchestratorError(Exception):
    """The base class of every error that the product expects and can explain."""


class InputError(OrchestratorError):
    """A spec, an argument, the data or a run folder cannot be used as given."""


class AmbiguousError(InputError):
    """The data can be read in several ways, and the message has the setting for each."""

    @classmethod
    def between(cls, question: str, choices: Mapping[str, Sequence[str]]) -> "AmbiguousError":
        """Builds the error. `choices` maps each outcome to the PATH=VALUE settings that give it."""
        lines = (
            f"  {shlex.join(word for each in settings for word in ('--set', each))}  {outcome}"
            for outcome, settings in choices.items()
        )
        request = f"{question} Say which, here or in the spec:"
        return cls("\n".join(map(one_line, [request, *lines])))


class UnreadableError(InputError):
    """Some pictures could not be read. `problems` says why, and `predictions` has the others."""

    def __init__(self, problems: dict[str, str], predictions: list[Any]) -> None:
        super().__init__(problems, predictions)
        self.problems, self.predictions = problems, predictions

    def __str__(self) -> str:
        lines = (one_line(f"{name}: {why}") for name, why in self.problems.items())
        return "\n  ".join(["cannot read", *lines])


class RunError(OrchestratorError):
    """The input was accepted, but the work failed."""


class CannotLearnError(RunError):
    """The diagnosis stopped a dead or diverged run."""


class CallbackError(RunError):
    """A user's callback raised an exception."""


class WriteError(RunError):
    """A file could not be written; the work can be resumed once it can."""


WORKER_DIED = "a worker died, perhaps for lack of memory; see the run's logs"


class WorkerLostError(RunError):
    """A worker's process or machine is gone; the same work may well succeed on another."""


class SpecError(InputError):
    """One value of a spec is at fault; `path` is its dotted path."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}" if self.path else self.problem


class MissingWeightsError(SpecError):
    """A backbone's pretrained weights cannot be had. `reason` also says how to supply them."""

    def __init__(self, reason: str) -> None:
        super().__init__("model.backbone", f"{reason} Or set model.pretrained: false.")
        self.reason, self.args = reason, (reason,)


def explain(error: BaseException) -> str:
    """Returns the cause of a failure, short enough for a table cell or a result file."""
    if isinstance(error, OrchestratorError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises a failed allocation by its message, as PyTorch and CUDA have no one class."""
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raises an `InputError` that names the extra to install, if `module` is missing."""
    # A mere folder of that name, such as wandb/, is found too, but has no origin.
    if not getattr(find_spec(module), "origin", None):
        advice = f"In a checkout: pip install '.[{extra}]'"
        raise InputError(f"{purpose} needs the extra '{extra}'. {advice}")


def some_of(names: Sequence[str]) -> str:
    """Joins the first few names for a message, and says how many more there are."""
    more = len(names) - _MAX_NAMED
    return one_line(", ".join(names[:_MAX_NAMED])) + (f" and {more:,} more" if more > 0 else "")


def printable(text: str) -> str:
    """Replaces the control characters that a terminal would take for commands."""
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    """Replaces what a name or a path could use to control a terminal, or to start a new line."""
    return printable(text).translate(_LINE_BREAKS)
