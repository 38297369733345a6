"""Mirrors run folders to MLflow and Weights & Biases.

Training knows nothing of trackers. The process that runs the workflow starts one `sender` for each
tracker, which reads the run folder and sends what is new. So plain runs, several workers, searches
and clusters are served alike, and a tracker's library can neither fail nor block the training.
"""

from orchestrator.loggers.trackers.requirements import require_installed, require_lasting_storage
from orchestrator.loggers.trackers.session import Mirror, catch_up, mirroring, mirroring_all

__all__ = [
    "Mirror",
    "catch_up",
    "mirroring",
    "mirroring_all",
    "require_installed",
    "require_lasting_storage",
]
