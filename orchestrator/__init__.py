"""Trains, tunes and scores image classifiers from a short YAML spec. Start with `submit`."""

from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, RunError, UnreadableError

if TYPE_CHECKING:
    from orchestrator.api import *

__all__ = [
    "Callback",
    "InputError",
    "Job",
    "Run",
    "RunError",
    "RunFailedError",
    "RunInterrupted",
    "Sweep",
    "SweepFailedError",
    "SweepInterrupted",
    "TrainingState",
    "UnreadableError",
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


def __getattr__(name: str) -> Any:
    """Loads the API on first use, so that importing the package stays instant."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from orchestrator import api

    return getattr(api, name)
