"""The public Python API, which the commands, scripts and notebooks all call.

Its modules import NumPy, PyTorch and Ray inside the functions that need them, so that a typo in a
spec is reported, and a stored run is shown, at once.
"""

from orchestrator.api.auditing import audit
from orchestrator.api.jobs import Job, list_jobs, resume_job, submit_job
from orchestrator.api.runs import (
    Run,
    RunFailedError,
    RunInterrupted,
    compare,
    list_runs,
    load_run,
    report,
)
from orchestrator.api.specs import init, schema
from orchestrator.api.training import check, clear_cache, doctor, list_cache, resume, submit
from orchestrator.spec.loading import example, list_examples

__all__ = [
    "Job",
    "Run",
    "RunFailedError",
    "RunInterrupted",
    "audit",
    "check",
    "clear_cache",
    "compare",
    "doctor",
    "example",
    "init",
    "list_cache",
    "list_examples",
    "list_jobs",
    "list_runs",
    "load_run",
    "report",
    "resume",
    "resume_job",
    "schema",
    "submit",
    "submit_job",
]
