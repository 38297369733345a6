"""Keeps a job that makes no progress from being requeued for ever."""

import hashlib

from orchestrator.launchers.slurm.folder import JobFolder
from orchestrator.runs.records.base import Record
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import files_under, locate, stamp

_MOST_STARTS = 6
# Unlike a preemption, the time limit will come at the same point next time.
_MOST_TIME_LIMITS = 2


class _Counts(Record):
    """What has happened to a job since its run last saved anything."""

    progress: str
    starts: int = 0
    time_limits: int = 0


class Restarts:
    """Counts a job's starts and time limits. Each method returns the reason to give up, if any."""

    def __init__(self, job: JobFolder) -> None:
        self.job = job

    def count_start(self) -> str | None:
        """Count that the job has started, or started again."""
        counts = self._counts()
        if counts.starts >= _MOST_STARTS:
            return (
                f"the job was interrupted {_MOST_STARTS} times in a row with no new checkpoint; "
                f"try a partition or a QOS where it is not preempted"
            )
        self._write(counts, starts=counts.starts + 1)
        return None

    def count_time_limit(self) -> str | None:
        """Count that the job has reached its time limit."""
        counts = self._counts()
        if counts.starts:  # Without a start, the counts are new, so this attempt made progress.
            counts = self._write(counts, time_limits=counts.time_limits + 1)
        if counts.time_limits >= _MOST_TIME_LIMITS:
            return (
                f"the job reached its time limit {_MOST_TIME_LIMITS} times in a row with no new "
                f'checkpoint; give it longer, as in --address "slurm --time=8:00:00"'
            )
        return None

    def _counts(self) -> _Counts:
        fresh = _Counts(progress=_progress(self.job.status().run))
        stored = read_record(self.job.restarts_file, _Counts)
        return stored if stored and stored.progress == fresh.progress else fresh

    def _write(self, counts: _Counts, **changes: int) -> _Counts:
        write_record(self.job.restarts_file, counts := counts.model_copy(update=changes))
        return counts


def _progress(run: str | None) -> str:
    """Return a digest that changes with each checkpoint and each new trial under a folder."""
    saved: list[tuple[str, str | None]] = []
    for name in sorted(files_under(locate(run))) if run else ():
        if name.endswith(".safetensors"):
            saved.append((name, stamp(locate(f"{run}/{name}"))))
        elif name.endswith("/trial.json"):  # A trial that has lost leaves no weights.
            saved.append((name, None))
    return hashlib.sha256(ascii(saved).encode()).hexdigest()
