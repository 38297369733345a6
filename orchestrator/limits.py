"""Finds the cores and the memory that this process may use.

In a container or a Slurm job, `os.cpu_count` and psutil describe the whole machine. The real limits
are the CPU affinity and those of the process's cgroup, or of any cgroup above it. Not every Slurm
enforces what it has allocated, so its variables count too.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")
_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def usable_cores() -> int:
    """Counts the logical cores that can be kept busy, rounding a quota down but never to zero."""
    cores = os.cpu_count() or 1
    # These variables make OpenMP pin the main thread to one core, which is no limit on the others.
    is_pinned = any(os.getenv(name, "false").lower() != "false" for name in _OPENMP_BINDING)
    if hasattr(os, "sched_getaffinity") and not is_pinned:
        cores = len(os.sched_getaffinity(0))
    return max(1, min([cores, *_cpu_quotas(), *_from_slurm("CPUS_ON_NODE")]))


def usable_physical_cores() -> int:
    """Counts them without their hyperthreads, which add little to arithmetic."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or 1)


def usable_memory() -> int:
    """Returns the bytes of the machine's memory, or fewer if a cgroup allows only those."""
    limits = [psutil.virtual_memory().total]
    limits += [megabytes * 2**20 for megabytes in _from_slurm("MEM_PER_NODE")]
    for cores in _from_slurm("CPUS_ON_NODE"):
        limits += [cores * megabytes * 2**20 for megabytes in _from_slurm("MEM_PER_CPU")]
    for cgroup in _cgroups("memory"):
        limits += _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory.limit_in_bytes")
        # In v1, this also has the limits of the cgroups that a container cannot see.
        limits += _numbers(cgroup / "memory.stat", "hierarchical_memory_limit")
    return min(limits)


def _from_slurm(name: str) -> list[int]:
    """Reads a limit of this Slurm job, if there is one. Zero stands for the whole node."""
    text = os.environ.get(f"SLURM_{name}", "")
    return [int(text)] if text.isdecimal() and int(text) else []


@cache  # Every prediction asks.
def _cpu_quotas() -> list[int]:
    quotas = []
    for cgroup in _cgroups("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # The first is that of v2.
        match [number for name in files for number in _numbers(cgroup / name)]:
            case [quota, period]:
                quotas.append(quota // period)
    return quotas


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folder of this process's cgroup and those above it, in both v1 and v2."""
    own = {}
    for line in _lines(_PROC / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(_PROC / "mountinfo"):
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            root = root.replace(r"\134", "\\")  # systemd's names may have backslashes.
            # A container's mount starts at its own cgroup, and not at the top of the tree.
            for each in (own[kind], *own[kind].parents):
                if each.is_relative_to(root):
                    yield Path(mount_point, each.relative_to(root))


def _numbers(file: Path, prefix: str = "") -> list[int]:
    """Reads the numbers in the lines with this prefix. "max" and -1, for no limit, give none."""
    words = (word for line in _lines(file) if line.startswith(prefix) for word in line.split())
    return [int(word) for word in words if word.isdecimal()]


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return [os.fsdecode(line) for line in file.read_bytes().splitlines()]
    return []
