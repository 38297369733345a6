"""What the user's machine and a job on the head tell each other."""

from typing import Any

from orchestrator.runs.records.base import Record

REQUEST_FILE, DATA_ARCHIVE = "request.json", "data.zip"
STORAGE_VARIABLE = "ORCHESTRATOR_STORAGE"
# Under the head's log folder, which Ray's dashboard serves: a `Bulletin` for each job, and a link
# to its run. So a user needs nothing but the dashboard's port and token.
BOARD = "orchestrator"


class Submission(Record):
    spec: dict[str, Any]
    origin: dict[str, Any]
    out: str | None
    storage: str | None
    carried_data: str | None
    """The cache key of the decoded data in the archive."""
    why_not_carried: str | None


class Resumption(Record):
    run: str
    """An earlier job, or a folder as the cluster sees it."""
    epochs: int | None
    trials: int | None
    overrides: dict[str, Any]
    trusted_digests: frozenset[str] = frozenset()
    """The code that the user trusts. The head may be new, or shared with other people."""
    trust_code: bool = False


class Request(Record):
    job: str
    task: Submission | Resumption


class JobStatus(Record):
    run: str | None = None
    """The run's folder, once there is one."""
    notice: str = ""
    refusal: str | None = None
    """What was wrong with the input."""
