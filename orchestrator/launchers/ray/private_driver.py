"""The driver of a private Ray. `private_ray` starts it, in the environment that it needs."""

import os
import shutil
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path

from orchestrator.errors import explain
from orchestrator.launchers.ray.compat import start_lean_node
from orchestrator.launchers.ray.dispatch import run_on_ray
from orchestrator.launchers.ray.session import FAILURE_FILE, end_session, scratch_folder
from orchestrator.runs.folder import RunFolder
from orchestrator.startup import collect_garbage_rarely
from orchestrator.storage.locations import locate

# Only small messages pass through Ray; the images are memory-mapped from the cache.
_OBJECT_STORE_BYTES = 100 * 2**20


def _drive(folder: RunFolder, scratch: Path) -> None:
    import_module("ray")  # Before the thread, which imports some of the same packages.
    placement = folder.manifest().placement
    os.environ["OMP_NUM_THREADS"] = str(placement.threads)
    processes = placement.workers * placement.trial_workers
    # Loading code is most of the start, so it goes on while Ray comes up.
    threading.Thread(target=import_module, args=["pandas"], daemon=True).start()
    start_lean_node(
        scratch,
        cores=processes * placement.threads,
        gpus=processes if placement.device == "cuda" else 0,
        store_bytes=_OBJECT_STORE_BYTES,
    )
    run_on_ray(folder)


def _leave_with_parent(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    collect_garbage_rarely()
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
