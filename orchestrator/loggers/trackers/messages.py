"""Defines the lines of JSON that pass between a workflow's process and a sender."""

from orchestrator.runs.records.base import Record


class Request(Record):
    """Asks the sender to follow a run folder or, with `is_last`, to finish with it."""

    path: str
    is_last: bool = False


class Activity(Record):
    """Says what the sender is about to do, so that the workflow can tell when it hangs."""

    is_retry: bool = False
    """Whether the tracker failed the last time."""
    is_local: bool = False
    """Whether this needs no answer from the tracker, as with loading its library."""
    upload_bytes: int = 0


class Outcome(Record):
    """Says how an update of a run folder went."""

    path: str
    is_last: bool
    problem: str | None = None
    """It is stored in the run folder, so it is in our own words."""
    details: str | None = None
    """The traceback. It may quote credentials, so it must never be stored."""


class Report(Record):
    """One line from the sender."""

    content: Outcome | Activity
