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
from orchestrator.api.serving import create_app, serve
from orchestrator.api.specs import init, schema
from orchestrator.api.sweeps import Sweep, SweepFailedError, SweepInterrupted, load_sweep
from orchestrator.api.threshold import set_threshold
from orchestrator.api.training import check, clear_cache, doctor, list_cache, resume, submit
from orchestrator.spec.loading import example, list_examples
from orchestrator.training.user_callbacks import Callback, TrainingState

__all__ = [
    "Callback",
    "Job",
    "Run",
    "RunFailedError",
    "RunInterrupted",
    "Sweep",
    "SweepFailedError",
    "SweepInterrupted",
    "TrainingState",
    "audit",
    "check",
    "clear_cache",
    "compare",
    "create_app",
    "doctor",
    "example",
    "init",
    "list_cache",
    "list_examples",
    "list_jobs",
    "list_runs",
    "load_run",
    "load_sweep",
    "report",
    "resume",
    "resume_job",
    "schema",
    "serve",
    "set_threshold",
    "submit",
    "submit_job",
]
