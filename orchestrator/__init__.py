"""A short YAML spec in; a trained, tuned, honestly scored image classifier out."""

from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, RunError

if TYPE_CHECKING:
    from orchestrator.api import check, list_runs, load_run, resume, submit

__all__ = ["InputError", "RunError", "check", "list_runs", "load_run", "resume", "submit"]


def __getattr__(name: str) -> Any:
    """Loads the API on first use, so that importing the package stays instant."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from orchestrator import api

    return getattr(api, name)
