"""Gives a job this very package, and those of its dependencies that the cluster lacks.

The package goes in Ray's `py_modules`, which comes before any version that the cluster has
installed, and is an upload of its own, so it takes nothing from the room for a job's data.
"""

import hashlib
import json
import secrets
import shlex
import shutil
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from ray.job_submission import JobStatus, JobSubmissionClient

from orchestrator.errors import InputError, RunError
from orchestrator.launchers.ray import cluster_check

_PACKAGE = Path(__file__).parents[2]
_EXTRA = "cluster"
# Ray Train imports pandas, and an older one cannot be imported beside the NumPy 2 that we need.
_PANDAS = "pandas>=2.2.2"
# Training does not use these, and without them PyTorch makes the predictions.
_OPTIONAL = ("onnx", "onnxruntime", "onnxscript")
# Ray may have been started from an environment that is not on the PATH. The Ray worker that
# starts a job imports this file from the job's folder, and so tells the job which Python it is.
_SITECUSTOMIZE = "import os, sys\nos.environ.setdefault('ORCHESTRATOR_PYTHON', sys.executable)\n"
_CHECK_COMMAND = '"${ORCHESTRATOR_PYTHON:-python}" cluster_check.py'
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Project:
    """This package's version, and what it needs on a cluster."""

    version: str
    pythons: str
    requirements: list[str]

    @classmethod
    def read(cls) -> "Project":
        """Read a checkout's pyproject.toml, which its install may lag behind, or the wheel's."""
        with suppress(FileNotFoundError, KeyError):
            text = _PACKAGE.with_name("pyproject.toml").read_text(encoding="utf-8")
            if (project := tomllib.loads(text)["project"])["name"] == _PACKAGE.name:
                needs = [*project["dependencies"], *project["optional-dependencies"][_EXTRA]]
                return cls(project["version"], project["requires-python"], _for_a_job(needs))
        wheel = metadata.distribution(_PACKAGE.name)
        needs = [
            str(each).partition(";")[0]
            for each in map(Requirement, wheel.requires or [])
            if not each.marker or each.marker.evaluate({"extra": _EXTRA})
        ]
        return cls(wheel.version, wheel.metadata["Requires-Python"], _for_a_job(needs))

    def require_ray(self, version: str) -> None:
        """Refuse a cluster whose Ray is not one of those that we support."""
        for each in map(Requirement, self.requirements):
            if each.name == "ray" and not each.specifier.contains(version, prereleases=True):
                bounds = ",".join(sorted(map(str, each.specifier), reverse=True))
                raise InputError(
                    f"the cluster has Ray {version}, and a job needs ray{bounds}. A job never "
                    f"replaces it, so start the cluster with one of those"
                )


def _for_a_job(needs: list[str]) -> list[str]:
    return [*(each for each in needs if Requirement(each).name not in _OPTIONAL), _PANDAS]


@dataclass(frozen=True)
class JobEnvironment:
    """What `cluster_check.py` answers."""

    python: str = ""
    """The interpreter of the cluster's Ray."""
    packages: list[str] = field(default_factory=list)
    """The exact versions that each node has to install."""
    refusal: str | None = None

    def command(self, module: str) -> str:
        """Return the shell command that runs a module of ours in the job."""
        # For a job with packages, Ray makes a virtual environment and activates it.
        return shlex.join(["python" if self.packages else self.python, "-m", module])

    def runtime_env(self, project: Project, scratch: Path) -> dict[str, Any]:
        """Return Ray's `runtime_env`, some of whose files are written to `scratch`."""
        # Without this, a run would record the version that the cluster has installed.
        (info := scratch / f"{_PACKAGE.name}-{project.version}.dist-info").mkdir()
        fields = f"Metadata-Version: 2.1\nName: {_PACKAGE.name}\nVersion: {project.version}\n"
        (info / "METADATA").write_text(fields, encoding="utf-8")
        code = {"py_modules": [str(_PACKAGE), str(info)], "excludes": ["__pycache__"]}
        if not self.packages:
            return code
        # The list is complete, so --no-deps keeps pip away from Ray and PyTorch on every node.
        options = ["--no-deps", "--disable-pip-version-check", "--no-cache-dir"]
        return code | {"pip": {"packages": self.packages, "pip_install_options": options}}


def check_cluster(
    client: JobSubmissionClient, project: Project, session: str, scratch: Path
) -> JobEnvironment:
    """Ask the cluster what it lacks, unless an earlier answer from this `session` still holds."""
    command = f"{_CHECK_COMMAND} {shlex.join([project.pythons, *project.requirements])}"
    script = Path(cluster_check.__file__)
    question = hashlib.sha256(f"{session} {command}".encode() + script.read_bytes())
    label = {"orchestrator_check": question.hexdigest()}
    if earlier := _earlier_answer(client, label):
        return earlier

    (folder := scratch / "check").mkdir()
    shutil.copy(script, folder)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE, encoding="utf-8")
    name = client.submit_job(
        submission_id=f"orchestrator-check-{secrets.token_hex(4)}",
        entrypoint=command,
        runtime_env={"working_dir": str(folder)},
        metadata=label,
    )
    while not (job := client.get_job_info(name)).status.is_terminal():
        time.sleep(_POLL_SECONDS)
    output = client.get_job_logs(name)
    if not (answer := _answer_in(output)):
        reason = (output.strip() or job.message or "").strip().rpartition("\n")[2]
        raise RunError(f"the job {name}, which looks at the cluster's packages, failed: {reason}")
    if answer.refusal:
        raise InputError(answer.refusal)
    return answer


def _earlier_answer(client: JobSubmissionClient, label: dict[str, str]) -> JobEnvironment | None:
    """Find the latest check. A job that has failed since may mean that the cluster has changed."""
    jobs: list[Any] = client.list_jobs()
    for job in sorted(jobs, key=lambda job: job.end_time or 0, reverse=True):
        if job.status == JobStatus.FAILED:
            break
        if job.status == JobStatus.SUCCEEDED and job.metadata == label:
            return _answer_in(client.get_job_logs(job.submission_id))
    return None


def _answer_in(output: str) -> JobEnvironment | None:
    answers = (line for line in output.splitlines() if line.startswith(('{"python"', '{"refusal"')))
    return next((JobEnvironment(**json.loads(line)) for line in answers), None)
