"""The records of `doctor`, which checks a machine."""

from orchestrator.runs.records.base import Record


class Check(Record):
    """One thing that was tried, and what came of it."""

    name: str
    found: str
    fix: str | None = None
    """What to do about it. Only a check that failed has one."""
    images_per_second: float | None = None


class Checkup(Record):
    """What `doctor` found. It names no user, host or file, so it can go into a bug report."""

    ok: bool
    versions: dict[str, str]
    checks: list[Check]
    seconds: float
