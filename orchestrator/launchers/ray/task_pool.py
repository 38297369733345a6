"""Runs a sweep's runs side by side as plain Ray tasks, whose workers stay warm between them."""

import traceback
from collections.abc import Sequence
from typing import Any

import ray

from orchestrator.errors import WORKER_DIED, explain
from orchestrator.launchers.base import Task
from orchestrator.launchers.ray.head_storage import mount_if_unseen
from orchestrator.launchers.ray.runtime import restore_user_home
from orchestrator.launchers.ray.tasks import one_worker, result_of
from orchestrator.runs.records.run import Placement

_RETRIES_AFTER_A_DEATH = 2


def run_tasks(tasks: Sequence[Task], placement: Placement) -> list[str | None]:
    """Do what `Launcher.run_tasks` describes, on the Ray that this process has joined."""
    remote: Any = ray.remote(max_retries=_RETRIES_AFTER_A_DEATH, **one_worker(placement))(_run)
    calls, running = list[Any](), list[Any]()
    for task in tasks:
        # Ray would fill every free core, but the placement also takes the memory into account.
        if len(running) == placement.workers:
            _, running = ray.wait(running)
        calls.append(remote.remote(task, placement.threads))
        running.append(calls[-1])
    return list(map(_error_of, calls))


def _run(task: Task, threads: int) -> str | None:
    restore_user_home()
    import torch  # Ray's driver starts without it.

    torch.set_num_threads(threads)
    try:
        mount_if_unseen()
        task()
    except Exception as error:
        traceback.print_exc()
        return explain(error)
    return None


def _error_of(call: Any) -> Any:
    try:
        return result_of(call)
    except ray.exceptions.RayError:
        return WORKER_DIED
    except Exception as error:  # The worker could not load the task.
        return explain(error)
