"""What a job installs on a cluster, and which clusters it refuses. No Ray is running."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from helpers import tiny
from packaging.requirements import Requirement
from ray.job_submission import JobStatus

from orchestrator import InputError
from orchestrator.data.decoding import quietly
from orchestrator.data.sources.built_in import BUNDLED
from orchestrator.launchers.ray import cluster_check, job_environment
from orchestrator.launchers.ray.job_environment import JobEnvironment, Project, check_cluster
from orchestrator.launchers.ray.tasks import explaining_environment
from orchestrator.spec.loading import load_spec
from orchestrator.training.plan import decode_data

NEEDS = ["ray[train]>=2.59", "torch>=2.11", "torchvision>=0.26", "rich>=14"]
COMPLETE = {
    "ray 2.60.0": ['pandas; extra == "train"', 'fastapi; extra == "serve"'],
    "torch 2.11.0": [],
    "torchvision 0.26.0": ["torch==2.11.0"],
    "rich 14.0": [],
    "pandas 2.3": [],
}


def metadata_of(package, needs):
    name, version = package.split()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {each}" for each in needs]
    lines += ["Provides-Extra: train"]
    return f"{name}-{version}", "\n".join(lines)


def check(*, without=(), also=(), index=(), pythons=">=3.11"):
    """Runs the script in an environment that has `COMPLETE` with some changes."""
    venv.create("venv", symlinks=True)
    (site,) = Path("venv").glob("lib/*/site-packages")
    for tool in ("pip", "packaging"):
        (site / tool).symlink_to(Path(sysconfig.get_path("purelib"), tool))
    kept = {key: needs for key, needs in COMPLETE.items() if key.split()[0] not in without}
    for stem, text in (metadata_of(*each) for each in (kept | dict(also)).items()):
        (site / f"{stem}.dist-info").mkdir()
        (site / f"{stem}.dist-info/METADATA").write_text(text)
    Path("index").mkdir()
    for stem, text in (metadata_of(*each) for each in dict(index).items()):
        with zipfile.ZipFile(f"index/{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", text)
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0")
    env = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "index"}
    command = ["venv/bin/python", "-I", cluster_check.__file__, pythons, *NEEDS]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE).stdout)


def test_a_complete_cluster_installs_nothing():
    assert check() == {"python": str(Path("venv/bin/python").absolute()), "packages": []}


def test_only_what_is_missing_or_too_old_is_installed_and_it_suits_the_clusters_torch():
    index = {
        "ray 2.61.0": [],
        "torch 2.14.1": [],
        "torchvision 0.29.1": ["torch==2.14.1"],
        "torchvision 0.26.0": ["torch==2.11.0"],
        "rich 15.0": ["pygments"],
        "pygments 2.0": [],
        "pandas 3.0": [],
    }
    answer = check(without=("torchvision", "rich", "pandas"), also={"rich 13.0": []}, index=index)
    assert answer["packages"] == [
        "pandas==3.0",
        "pygments==2.0",
        "rich==15.0",
        "torchvision==0.26.0",
    ]


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"pythons": ">=4"}, f"has Python {sys.version.split()[0]}, and a job needs Python>=4"),
        ({"without": ["torch"]}, "head has no torch in"),
        ({"without": ["torch"], "also": {"torch 2.4.0": []}}, "has torch 2.4.0, and a job needs"),
        (
            {"without": ["torch", "torchvision"], "also": {"torch 2.11.0+cpu": []}},
            "from the index that its torch came from",
        ),
        ({"without": ["pandas"]}, "run this on every node: pip install 'pandas'"),
    ],
)
def test_an_unfit_cluster_is_told_what_to_change(cluster, message):
    assert message in check(**cluster)["refusal"]


def test_the_last_three_releases_of_ray_are_taken():
    project = Project.read()
    for version in ("2.59.0", "2.60.1", "2.61.0", ray.__version__):
        project.require_ray(version)
    for version in ("2.58.2", "2.62.0", "3.0.0.dev0"):
        with pytest.raises(InputError, match=f"has Ray {version}, and a job needs ray>=2.59,<2.62"):
            project.require_ray(version)


def test_an_installed_package_reads_its_needs_from_its_metadata(tmp_path, monkeypatch):
    needs = ["torch>=2.11", "ray[default]; extra == 'cluster'", "onnx", "wandb; extra == 'wandb'"]
    stem, text = metadata_of("orchestrator 9.0", needs)
    Path(f"{stem}.dist-info").mkdir()
    Path(f"{stem}.dist-info/METADATA").write_text(f"{text}\nRequires-Python: >=3.12")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(job_environment, "_PACKAGE", tmp_path / "orchestrator")
    project = Project.read()
    assert (project.version, project.pythons) == ("9.0", ">=3.12")
    assert [Requirement(each).name for each in project.requirements] == ["torch", "ray", "pandas"]


def test_no_node_resolves_dependencies_itself(tmp_path):
    pip = JobEnvironment("python", ["timm==1.0"]).runtime_env(Project.read(), tmp_path)["pip"]
    assert (pip["packages"], "--no-deps" in pip["pip_install_options"]) == (["timm==1.0"], True)


class JobLog:
    """Stands for Ray's client. Each job ends at once, and prints how many came before it."""

    def __init__(self):
        self.jobs = {}

    def submit_job(self, submission_id, metadata, status=JobStatus.SUCCEEDED, **_):
        self.jobs[submission_id] = SimpleNamespace(
            submission_id=submission_id, metadata=metadata, status=status, end_time=len(self.jobs)
        )
        return submission_id

    def list_jobs(self):
        return list(self.jobs.values())

    def get_job_info(self, name):
        return self.jobs[name]

    def get_job_logs(self, name):
        return f"Runtime env is setting up.\n{json.dumps({'python': self.jobs[name].end_time})}\n"


def test_a_cluster_is_checked_again_only_after_a_failure_or_a_restart(tmp_path_factory):
    def answering_job(session):
        scratch = tmp_path_factory.mktemp("scratch")
        return check_cluster(client, Project.read(), session, scratch).python

    client = JobLog()
    assert [answering_job("first"), answering_job("first")] == [0, 0]
    client.submit_job("training", {}, JobStatus.FAILED)
    assert [answering_job(each) for each in ("first", "first", "second")] == [2, 2, 3]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            ray.exceptions.RuntimeEnvSetupError("Traceback\n  ERROR: No matching timm\n  more"),
            "a node cannot install what the job needs: No matching timm\nLet every node",
        ),
        (
            ray.exceptions.RayTaskError(
                "_inspect", "ModuleNotFoundError: No module named 'torch'", RuntimeError()
            ),
            "a node has no Python module 'torch'",
        ),
    ],
)
def test_a_node_that_differs_from_the_head_is_explained(error, message):
    with pytest.raises(InputError, match=message), explaining_environment():
        raise error


def test_the_mnist_that_a_job_brings_is_not_decoded_again(tmp_path, monkeypatch):
    spec, _ = load_spec(tiny())
    first = decode_data(spec, quietly).folder
    monkeypatch.setitem(BUNDLED, "mnist", shutil.copytree(BUNDLED["mnist"], tmp_path / "copy"))
    assert decode_data(spec, quietly).folder == first
