"""Cores and memory under cgroups, laid out as Docker, Kubernetes and Slurm lay them out."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from helpers import tiny

from orchestrator import InputError, check, limits, submit
from orchestrator.launchers.placement import local_machine

GB, NO_V1_LIMIT = 10**9, 9223372036854771712
V2 = "30 25 0:26 / {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = """\
31 25 0:27 {root} {top}/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct
32 25 0:28 {root} {top}/memory ro master:9 - cgroup cgroup rw,memory
33 25 0:29 / {top}/cpuset ro - cgroup cgroup rw,cpuset
34 25 0:30 / {top}/unified rw - cgroup2 cgroup2 rw"""


def v2(path, files):
    return f"0::{path}", V2, files


def v1(path, root, files):
    groups = f"5:cpuset:/\n4:cpu,cpuacct:{path}\n3:memory:{path}\n1:name=systemd:/\n0::/"
    return groups, V1.replace("{root}", root), files


def v1_quota(folder, quota):
    prefix = f"cpu,cpuacct/{folder}/cpu.cfs"
    return {f"{prefix}_quota_us": quota, f"{prefix}_period_us": 100000}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Puts this process into made-up cgroups, on a machine of 64 cores and 256 GB."""
    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GB))

    def enter(groups, mounts, files):
        Path("cgroup").write_text(groups)
        Path("mountinfo").write_text(mounts.format(top=tmp_path / "sys"))
        for name, content in files.items():
            (file := Path("sys", name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")
        limits._cpu_quotas.cache_clear()

    limits._cpu_quotas.cache_clear()
    yield enter
    limits._cpu_quotas.cache_clear()


LAYOUTS = {
    "no limits": (v2("/a", {"a/cpu.max": "max 100000", "a/memory.max": "max"}), 64, 256),
    "limits above the machine": (v2("/", {"cpu.max": "900 10", "memory.max": 999 * GB}), 64, 256),
    "Docker": (v2("/", {"cpu.max": "250000 100000", "memory.max": 4 * GB}), 2, 4),
    "half a core": (v2("/", {"cpu.max": "50000 100000"}), 1, 256),
    "a pod's limits, above its container's": (
        v2(
            "/pods/pod/app",
            {
                "pods/memory.max": 200 * GB,
                "pods/pod/cpu.max": "300000 100000",
                "pods/pod/memory.max": 6 * GB,
                "pods/pod/app/cpu.max": "800000 100000",
                "pods/pod/app/memory.max": "max",
                "pods/other/memory.max": GB,
            },
        ),
        3,
        6,
    ),
    "Docker on v1": (
        v1(
            "/docker/f00",
            "/docker/f00",
            {**v1_quota(".", 400000), "memory/memory.limit_in_bytes": 8 * GB},
        ),
        4,
        8,
    ),
    "a limit that the container cannot see": (
        v1(
            r"/machine\x2da/app",
            r"/machine\134x2da/app",
            {
                **v1_quota(".", -1),
                "memory/memory.limit_in_bytes": NO_V1_LIMIT,
                "memory/memory.stat": f"cache 4096\nhierarchical_memory_limit {5 * GB}",
            },
        ),
        64,
        5,
    ),
    "Slurm on v1": (
        v1(
            "/slurm/job_7/step_0",
            "/",
            {
                **v1_quota("slurm/job_7/step_0", -1),
                "memory/slurm/job_7/memory.limit_in_bytes": 16 * GB,
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_V1_LIMIT,
            },
        ),
        64,
        16,
    ),
}


@pytest.mark.parametrize(("layout", "cores", "gigabytes"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_limit_counts(enter, layout, cores, gigabytes):
    enter(*layout)
    assert (limits.usable_cores(), limits.usable_memory()) == (cores, gigabytes * GB)
    assert limits.usable_physical_cores() == min(cores, 32)


def test_a_system_without_cgroups_or_affinity_has_the_whole_machine(enter, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert (limits.usable_cores(), limits.usable_memory()) == (64, 256 * GB)


def test_the_affinity_counts_unless_openmp_has_pinned_the_thread(enter, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3})
    assert limits.usable_cores() == 1
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    assert limits.usable_cores() == 64


def test_a_network_that_exceeds_the_containers_memory_is_refused(enter):
    enter(*v2("/", {"memory.max": GB // 10}))
    with pytest.raises(InputError, match=r"a worker has 0\.1 GB"):
        submit(tiny({"model.layers": ["flatten", {"dense": 40000}, {"dense": "classes"}]}))


def test_the_estimate_counts_only_the_cores_of_the_quota(enter):
    spec = tiny({"model.layers": ["flatten", {"dense": 4000}, {"dense": "classes"}]})
    unlimited = check(spec).estimate.seconds
    enter(*v2("/", {"cpu.max": "100000 100000"}))
    assert check(spec).estimate.seconds > unlimited


def test_a_run_keeps_to_the_quota_and_restores_the_callers_threads(enter):
    enter(*v2("/", {"cpu.max": "100000 100000"}))
    earlier, seen = torch.get_num_threads(), set()

    def count_threads(module, inputs):
        seen.add(torch.get_num_threads())

    torch.set_num_threads(3)
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(count_threads):
            run = submit(tiny())
            run.predict(np.zeros((28, 28), np.uint8)), run.evaluate()
        assert (seen, local_machine("cpu").cores, torch.get_num_threads()) == ({1}, 1, 3)
    finally:
        torch.set_num_threads(earlier)
