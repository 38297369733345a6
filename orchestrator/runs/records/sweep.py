"""The records of a sweep, which is several runs that one command trains."""

from datetime import datetime
from typing import Any, Literal

from orchestrator.runs.records.base import Record
from orchestrator.runs.records.run import FORMAT, Status
from orchestrator.runs.records.training import Scores


class SweepSpec(Record):
    """One of the specs that were submitted, and the data that all its runs are to train on."""

    name: str
    """Its folder under specs/."""
    origin: dict[str, Any]
    """The file and the lines that it came from, for error messages."""
    cache_key: str
    digest: str


class SweepMember(Record):
    """One run of a sweep: a spec, with the seed, the fold and the time that this run gets."""

    name: str
    """Its folder inside the sweep's."""
    spec: str
    overrides: dict[str, Any]


class SweepManifest(Record):
    """The content of sweep.json."""

    format: int = FORMAT
    id: str
    name: str
    started: datetime
    specs: list[SweepSpec]
    members: list[SweepMember]
    overrides: dict[str, Any] = {}
    """What `resume` has changed for all runs, some of which may not have had their turn yet."""
    errors: dict[str, str] = {}
    """Why a run failed, by its name, if the run could not record that itself."""
    seconds: float | None = None
    """The wall time of the last attempt, once that has ended."""


class MemberResult(Record):
    """How one run of a sweep ended, or where it stands."""

    name: str
    path: str
    status: Literal[Status, "waiting"]
    validation: Scores | None = None
    test: Scores | None = None
    error: str | None = None


class SweepResult(Record):
    """How a sweep ended, or where it stands. It has `finished` only if all its runs have."""

    name: str
    status: Status
    error: str | None = None
    seconds: float | None = None
    runs: list[MemberResult]
