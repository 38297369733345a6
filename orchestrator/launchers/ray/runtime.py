"""Holds the settings and helpers that all our processes on Ray have in common."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Placement
from orchestrator.training.user_callbacks import NO_CALLBACKS, CallbackList

if TYPE_CHECKING:
    from orchestrator.launchers.base import Task

USER_HOME_VARIABLE = "ORCHESTRATOR_USER_HOME"
SCRATCH_VARIABLE = "ORCHESTRATOR_SCRATCH"
CALLBACKS_FILE = "callbacks.pickle"
JOBS_FOLDER = "orchestrator"
"""Under the head's log folder. It has each job's `JobStatus`, and a link to the job's run."""
RAY_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # The run folder is the record, so Tune need not keep its own.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
}


def run_on_ray(folder: RunFolder) -> None:
    """Train a run on the Ray that this process has joined. Only the library it needs is loaded."""
    if folder.manifest().placement.runner == "ray_tune":
        from orchestrator.launchers.ray.tune import run_search

        run_search(folder)
    else:
        from orchestrator.launchers.ray.train import run_data_parallel

        run_data_parallel(folder)


def run_tasks_on_ray(tasks: Sequence["Task"], placement: Placement) -> list[str | None]:
    """Run tasks on the Ray that this process has joined. Only that process imports Ray."""
    from orchestrator.launchers.ray.task_pool import run_tasks

    return run_tasks(tasks, placement)


def restore_user_home() -> None:
    """Undo the private home of Ray's daemons, so that a worker finds the user's caches."""
    if home := os.environ.get(USER_HOME_VARIABLE):
        os.environ["HOME"] = home


def user_callbacks() -> CallbackList:
    """Return the callbacks that were left for the workers of a private Ray. A cluster has none."""
    scratch = os.environ.get(SCRATCH_VARIABLE)
    has_any = scratch and (file := Path(scratch, CALLBACKS_FILE)).exists()
    return CallbackList.load(file) if has_any else NO_CALLBACKS


def scratch_folder() -> Path:
    """Return the folder for Ray's own files. A cluster's worker inherits none, and makes one."""
    if SCRATCH_VARIABLE not in os.environ:
        os.environ[SCRATCH_VARIABLE] = tempfile.mkdtemp(prefix="orchestrator-")
    return Path(os.environ[SCRATCH_VARIABLE])
