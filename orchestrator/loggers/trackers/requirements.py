"""Refuses, before any training, a tracker that is sure to lose the run."""

import os

from orchestrator.errors import SpecError, require_extra
from orchestrator.spec.root import Spec


def require_installed(spec: Spec) -> None:
    """Raises an `InputError` that names the extra to install, if a tracker's library is missing."""
    for tracker in spec.loggers:
        require_extra(tracker.kind, tracker.kind, f"the logger {tracker.kind}")


def require_lasting_storage(spec: Spec) -> None:
    """Refuses a tracker that would write to a head's own disk, where the user would not look."""
    kinds = {tracker.kind for tracker in spec.loggers}
    is_offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun")
    for is_needed, variable in (
        ("mlflow" in kinds, "MLFLOW_TRACKING_URI"),
        ("wandb" in kinds and is_offline, "WANDB_DIR"),
    ):
        if is_needed and not os.environ.get(variable):
            raise SpecError(
                "loggers",
                f"{variable} is not set on the cluster's head, which sends the run. Export it "
                f"there before `ray start`; a job does not get your own environment",
            )
