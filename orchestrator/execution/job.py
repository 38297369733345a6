"""The driver of a private Ray. `private_ray` starts it, in the environment that it needs."""

import os
import shutil
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path

from orchestrator.errors import explain
from orchestrator.execution.ray_internals import start_without_dashboard
from orchestrator.execution.session import FAILURE_FILE, end_session, scratch_folder
from orchestrator.locations import locate
from orchestrator.runs.folder import RunFolder

# Only small messages pass through Ray; the images are memory-mapped from the cache.
_OBJECT_STORE_BYTES = 100 * 2**20
_TRIAL_MODULES = "orchestrator.execution.search.actor,orchestrator.execution.search.runner"


def run_on_ray(folder: RunFolder) -> None:
    """On whichever Ray this process has joined."""
    if folder.spec.has_trials:
        from orchestrator.execution.search.driver import run_search

        run_search(folder)
    else:
        from orchestrator.execution.data_parallel import run_data_parallel

        run_data_parallel(folder)


def _drive(folder: RunFolder, scratch: Path) -> None:
    import ray

    placement = folder.manifest().attempts[-1].placement
    os.environ["OMP_NUM_THREADS"] = str(placement.threads)
    processes = placement.workers * placement.trial_workers
    start_without_dashboard()
    # Loading code is most of the start, so the driver and the workers do it while Ray comes up.
    if placement.runner == "ray_tune" and placement.trial_workers == 1:
        os.environ["RAY_preload_python_modules"] = _TRIAL_MODULES  # noqa: SIM112
    threading.Thread(target=import_module, args=["pandas"], daemon=True).start()
    ray.init(
        address="local",
        num_cpus=processes * placement.threads,
        num_gpus=processes if placement.device == "cuda" else 0,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        _temp_dir=str(scratch),
    )
    run_on_ray(folder)


def _leave_with_parent(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    run, scratch = locate(sys.argv[1]), scratch_folder()
    threading.Thread(target=_leave_with_parent, args=[scratch], daemon=True).start()
    status = 0
    try:
        _drive(RunFolder.open(run), scratch)
    except Exception as error:
        status = 1
        (scratch / FAILURE_FILE).write_text(explain(error), encoding="utf-8")
        traceback.print_exc()
    # Ray's orderly shutdown takes seconds, and the parent ends the whole session anyway.
    end_session(os.getpid())
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
