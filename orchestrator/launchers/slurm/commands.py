"""Calls Slurm's commands. None of them needs accounting, which not every site has."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import InputError, one_line

_SET_HERE = "is set by orchestrator, which finds the job and its log by it"
_REFUSED_OPTIONS = {
    "--job-name": ("-J", _SET_HERE),
    "--output": ("-o", _SET_HERE),
    "--error": ("-e", _SET_HERE),
    "--chdir": ("-D", "cannot be used; the job starts in the folder that you submit it from"),
    "--wrap": (None, "cannot be used, as the job has its own command"),
    "--array": ("-a", "cannot be used, as all its tasks would write to one run"),
    "--wait": ("-W", "is not needed, as a job is followed unless you add --detach"),
    "--test-only": (None, "would start no job; give it to sbatch itself"),
}
# These variables would filter or reshape the answers, or do what a refused option does.
_IGNORED_VARIABLES = ("SQUEUE_", "SCANCEL_", "SBATCH_ARRAY_INX", "SBATCH_WAIT=", "SBATCH_ERROR")
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_FIELDS = "JobID", "Name", "State", "StartTime", "PreemptTime", "RestartCnt", "Reason"
_ENDED_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)


@dataclass(frozen=True)
class QueueEntry:
    """What squeue says about a job. Slurm forgets a job some minutes after its end."""

    id: str
    name: str
    state: str
    was_preempted: bool
    """Whether it has been chosen for preemption since it last started."""
    restarts: int
    reason: str

    @property
    def has_ended(self) -> bool:
        """Whether the job's processes are gone, and it is not going to start again."""
        return self.state in _ENDED_STATES


def sbatch_options(text: str) -> list[str]:
    """Split the user's options as a shell would, and refuse those that cannot work."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"cannot read the sbatch options in --address: {error}") from None
    for name in (word.partition("=")[0] for word in words):
        for option, (short, why) in _REFUSED_OPTIONS.items():
            # sbatch takes any abbreviation of a long option.
            if (len(name) > len("--") and option.startswith(name)) or name[:2] == short:
                raise InputError(f"sbatch's {option} {why}")
    if words and not words[0].startswith("-"):
        raise InputError(
            "after slurm, --address takes sbatch's options, as in "
            '--address "slurm --partition=gpu --time=4:00:00"'
        )
    return words


def sbatch(options: Sequence[str]) -> str | None:
    """Submit a job. Where a site has several clusters, return the one that took it."""
    # The job gets this environment, but must not take this shell's GPUs or job for its own.
    environment = {
        name: value
        for name, value in _environment().items()
        if name != "CUDA_VISIBLE_DEVICES"
        and (name in _SITE_VARIABLES or not name.startswith(("SLURM_", "SLURMD_")))
    }
    try:
        answer = _call(["sbatch", "--parsable", *options], environment)
    except OSError as error:
        raise InputError(str(error)) from None
    found = re.search(r"^\d+;(\S+)$", answer, re.MULTILINE)
    return found[1] if found else None


def squeue(name: str | None = None, cluster: str | None = None) -> dict[str, QueueEntry]:
    """Return the user's job of this name, or all their jobs, by name."""
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    command = ["squeue", "--noheader", "--all", "--states=all", f"--Format={columns}"]
    environment = _environment() | {"SLURM_TIME_FORMAT": "%s"}
    entries = {}
    for line in _call([*command, *_selection(name, cluster)], environment).splitlines():
        if len(values := line.split("|")[:-1]) == len(_FIELDS):
            job, name, state, start, preemption, restarts, reason = values
            # A job that was requeued may still have the time of an earlier preemption.
            is_recent = start.isdigit() and preemption.isdigit() and int(preemption) >= int(start)
            entries[name] = QueueEntry(job, name, state, is_recent, int(restarts), reason)
    return entries


def scancel(name: str, cluster: str | None) -> None:
    """Cancel the user's job of this name, if there is one."""
    _call(["scancel", *_selection(name, cluster)], _environment())


def requeue(job_id: str) -> None:
    """Put a job back into the queue, which also works while Slurm is ending it."""
    _call(["scontrol", "requeue", job_id], _environment())


def _selection(name: str | None, cluster: str | None) -> list[str]:
    filters = {"--user": str(os.getuid()), "--name": name, "--clusters": cluster}
    return [f"{option}={value}" for option, value in filters.items() if value]


def _environment() -> dict[str, str]:
    variables = os.environ.items()
    return {key: value for key, value in variables if not f"{key}=".startswith(_IGNORED_VARIABLES)}


def _call(command: list[str], environment: dict[str, str]) -> str:
    """Return a command's output, or raise an `OSError` that has its complaints in one line."""
    program = command[0]
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise InputError(
            f"this machine has no {program}; use --address slurm on the cluster's login node"
        ) from None
    if done.returncode:
        lines = re.sub(
            rf"(?m)^(\S*{program}: )?(error: |fatal: )?|^Try .*--help.*", "", done.stderr
        )
        complaints = dict.fromkeys(filter(None, (each.strip(" -") for each in lines.splitlines())))
        raise OSError(one_line(f"{program}: {'; '.join(complaints) or 'it failed'}"))
    return done.stdout
