"""The batch process of a Slurm job. It runs the request in a child, and requeues the job.

Slurm sends SIGTERM for a preemption, for the time limit and for scancel alike, and kills the job
soon after. So this process does no work of its own, and is always free to ask Slurm which it was.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from orchestrator.data.cache_folder import CACHE_VARIABLE, cache_root
from orchestrator.launchers.ray.private import end_session
from orchestrator.launchers.ray.runtime import SCRATCH_VARIABLE
from orchestrator.launchers.slurm import commands
from orchestrator.launchers.slurm.commands import QueueEntry
from orchestrator.launchers.slurm.folder import JobFolder, Outcome
from orchestrator.launchers.slurm.restarts import Restarts
from orchestrator.limits import usable_cores

_HEAD = "orchestrator.cli.slurm_head"
_POLL_SECONDS = 0.1
_ENDING_SECONDS = 20  # By default, Slurm kills a job 30 seconds after SIGTERM.


class BatchProcess:
    """Runs a job once, from its start or its requeuing until it ends or is interrupted."""

    def __init__(self, job: JobFolder) -> None:
        self.job, self.restarts, self.was_signalled = job, Restarts(job), False

    def on_signal(self, *_: object) -> None:
        """Note that the job is to end."""
        self.was_signalled = True

    def run(self) -> Outcome | None:
        """Return how the job ended, or None if it may start again."""
        if self.job.stop_file.exists():
            return Outcome(state="stopped")
        if reason := self.restarts.count_start():
            return Outcome(state="failed", reason=reason)
        node, count = os.environ["SLURMD_NODENAME"], os.environ["SLURM_JOB_NUM_NODES"]
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} Starting on {node}; nodes: {count}", flush=True)
        # TMPDIR is not used, as there the paths of Ray's sockets can pass the system's limit.
        with tempfile.TemporaryDirectory(
            prefix="orchestrator-", dir="/tmp", ignore_cleanup_errors=True
        ) as scratch:
            head = subprocess.Popen(
                [sys.executable, "-m", _HEAD, str(self.job.path)],
                env=_head_environment(scratch),
                start_new_session=True,
            )
            try:
                while head.poll() is None and not self.was_signalled:
                    time.sleep(_POLL_SECONDS)
                head.terminate()
                return self._decide(head.poll())
            finally:
                with suppress(subprocess.TimeoutExpired):
                    head.wait(_ENDING_SECONDS)
                end_session(head.pid)

    def _decide(self, exit_status: int | None) -> Outcome | None:
        if exit_status == 0:
            return Outcome(state="succeeded")
        # Slurm is asked also without a signal, which may have reached only the other nodes so far.
        try:
            entry = commands.squeue(self.job.name).get(self.job.name)
        except OSError as error:
            print(f"The job cannot ask Slurm why it is ending: {error}", flush=True)
            return None
        if self.job.stop_file.exists():
            return Outcome(state="stopped")
        if entry and entry.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return None  # Slurm has requeued it already.
        if entry and (entry.was_preempted or entry.reason == "TimeLimit"):
            return self._requeue(entry)
        if self.was_signalled or (entry and entry.state == "COMPLETING"):
            return Outcome(state="stopped")
        if exit_status and exit_status < 0:
            reason = f"the job was killed by signal {-exit_status}, perhaps for lack of memory"
            return Outcome(state="failed", reason=f"{reason}; see --mem, and {self.job.log_file}")
        return Outcome(state="failed")

    def _requeue(self, entry: QueueEntry) -> Outcome | None:
        if not entry.was_preempted and (reason := self.restarts.count_time_limit()):
            return Outcome(state="failed", reason=reason)
        event = "was preempted" if entry.was_preempted else "reached its time limit"
        try:
            commands.requeue(entry.id)
        except OSError as error:
            reason = f"the job {event}, and cannot be requeued ({error}); `resume` carries it on"
            return Outcome(state="failed", reason=reason)
        print(f"The job {event}, and is back in the queue.", flush=True)
        return None


def _head_environment(scratch: str) -> dict[str, str]:
    """Keep the job to the cores and GPUs that it was given, also where Slurm does not."""
    # A login shell often limits the threads to one, out of regard for the login node.
    inherited = {name: value for name, value in os.environ.items() if name != "MKL_NUM_THREADS"}
    return {
        **({} if os.environ.get("SLURM_GPUS_ON_NODE") else {"CUDA_VISIBLE_DEVICES": ""}),
        **inherited,
        "OMP_NUM_THREADS": str(usable_cores()),
        SCRATCH_VARIABLE: scratch,
        CACHE_VARIABLE: str(cache_root()),  # It may be relative, and the child changes its folder.
    }


def main() -> int:
    """Run the job whose folder is the argument, and return its exit status for Slurm."""
    process = BatchProcess(job := JobFolder(Path(sys.argv[1])))
    signal.signal(signal.SIGTERM, process.on_signal)
    if ended := job.outcome():  # Someone has requeued a job that was over.
        return int(ended.state != "succeeded")
    if outcome := process.run():
        if outcome.reason:
            print(f"error: {outcome.reason}", flush=True)
        job.close(outcome)
    return 0 if outcome and outcome.state == "succeeded" else 1


if __name__ == "__main__":
    sys.exit(main())
