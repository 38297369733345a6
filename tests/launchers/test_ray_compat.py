"""What we rely on in Ray's private parts is still there. Other tests run them."""

import re
import subprocess
from pathlib import Path

import pytest
import ray
import ray.train
from ray._private import ray_constants
from ray._private.node import Node
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from orchestrator.launchers.ray import compat as core
from orchestrator.launchers.ray import compat_train as train
from orchestrator.launchers.ray.jobs import _SubmissionClient
from orchestrator.launchers.ray.runtime import RAY_SETTINGS

RAY = Path(ray.__file__).parent


@pytest.mark.parametrize("name", [*core.PRIVATE_NODE_SETTINGS, *RAY_SETTINGS])
def test_ray_reads_each_variable_that_we_set(name):
    # The lower-case ones are options of its C++ core.
    is_core = not name.isupper()
    places = ["_raylet.so"] if is_core else ["_private", "train", "tune"]
    word = name.removeprefix("RAY_") if is_core else name
    assert subprocess.run(["grep", "-rqF", word, *places], cwd=RAY).returncode == 0


def test_the_daemons_that_we_leave_out_have_these_names():
    assert all(callable(getattr(Node, name)) for name in core._UNUSED_DAEMONS)


def test_the_script_that_we_stand_in_for_takes_these_options():
    script = (RAY / "_private" / "workers" / ray_constants.SETUP_WORKER_FILENAME).read_text()
    assert re.findall(r'"(--[a-z-]+)"', script) == [
        "--serialized-runtime-env-context",
        "--language",
    ]


def test_our_trainers_override_what_exists():
    for ours in (train.ClusterRayTrainer, train.LocalRayTrainer, train._WithoutAutoscaler):
        methods = (name for name, each in vars(ours).items() if callable(each))
        assert all(hasattr(ours.__base__, name) for name in methods)
    assert train.is_dead_worker(WorkerHealthCheckFailedError("gone", RuntimeError()))


def test_our_job_client_overrides_what_exists():
    assert all(
        hasattr(_SubmissionClient.__base__, name) for name in ("_do_request", "_raise_error")
    )


def test_a_placement_group_is_told_by_its_job():
    job, other = (ray.JobID.from_int(number) for number in (1, 2))
    group = ray.PlacementGroupID.of(job).hex()
    assert [core.is_group_of_job(group, each.hex()) for each in (job, other)] == [True, False]
